"""This module manages one node's `--save-dir`: who writes there, and how files are replaced."""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import BinaryIO

from mtdist.checkpoint.container import (
    DamagedCheckpointError,
    is_intact,
    name_base,
    write_container,
)
from mtdist.checkpoint.file import (
    Checkpoint,
    CheckpointSummary,
    read_summary,
    select_base,
    verify_checkpoint,
    write_checkpoint,
)
from mtdist.checkpoint.file_types import is_pickled
from mtdist.checkpoint.names import BEST, LAST, LOCK, PREVIOUS, choose_writable_path, is_managed
from mtdist.checkpoint.retention import supersedes
from mtdist.errors import DataError, describe_os_error
from mtdist.files import PARTIAL_SUFFIX, atomic_file, flush_to_disk

logger = logging.getLogger(__name__)


class SaveFolder:
    """A save folder holds each checkpoint as NAME.safetensors, with a link to it as NAME.pt."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_writer = False
        """Whether this process took the lock. Of the ranks that share a folder, only one does."""
        self._lock_path = path / LOCK
        self._lock: BinaryIO | None = None
        self._job_id = ""
        self._damaged_names: set[str] = set()
        self._base: Path | None = None

    def get_path(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def try_to_become_writer(self, job_id: str) -> None:
        """Create the folder and lock it until this process ends, unless another process has.

        `job_id` has 32 hexadecimal digits, and is written into the lock file.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock_path = choose_writable_path(self.path / LOCK, _is_our_lock)
            lock = self._lock_path.open("a+b", buffering=0)
            if not _try_lock(lock):
                lock.close()
                return
            lock.truncate(0)
            lock.write(job_id.encode())
            os.fsync(lock.fileno())  # otherwise other nodes may not see the id over NFS
            self._lock, self._job_id = lock, job_id
            self._remove_temporary_files()
        except OSError as error:
            raise DataError(f"Cannot use --save-dir: {describe_os_error(error)}.") from None
        self.is_writer = True

    @property
    def is_locked(self) -> bool:
        """Whether the lock file that this process locked is still in the folder."""
        return self._lock is not None and is_open_at(self._lock, self._lock_path)

    def recreate_if_deleted(self) -> None:
        """Create the folder and its lock again, unless another job has done so meanwhile."""
        if self.is_locked:
            return
        was_deleted = not self.path.exists()
        self.try_to_become_writer(self._job_id)
        if not self.is_locked:
            raise DataError(f"{self.path} was deleted, and another job now saves there.")
        if was_deleted:
            logger.warning("%s has vanished with its checkpoints, and is made again", self.path)

    def read_writer_job_id(self) -> str:
        """Return the id of the job that last locked the folder."""
        return self._lock_path.read_text()

    def read_summaries(self) -> dict[str, CheckpointSummary]:
        """Return the summary of each readable checkpoint that the run manages, by name."""
        summaries = {}
        for path in sorted(self.path.glob("checkpoint*.safetensors")):
            if is_managed(path.stem) and (summary := _read_summary_or_none(path)):
                summaries[path.stem] = summary
        return summaries

    def find_foreign_file(self, name: str) -> Path | None:
        """Return NAME.pt if it is a checkpoint that another trainer saved, and not our link."""
        link = self.path / f"{name}.pt"
        return link if link.is_file() and is_pickled(link) else None

    def prune(self, name: str, newest: CheckpointSummary) -> None:
        """Delete a checkpoint. One from an earlier stage of the run is renamed instead."""
        self._keep_unless_superseded(name, newest)
        link = self.path / f"{name}.pt"
        if link.is_symlink() and link.readlink().name == self.get_path(name).name:
            link.unlink()
        self.get_path(name).unlink(missing_ok=True)

    def require_free_space(self, size_bytes: int) -> None:
        free = shutil.disk_usage(self.path).free
        if free < size_bytes:
            raise DataError(
                f"{self.path} has {free / 1e6:,.1f} MB free, but saving needs at least "
                f"{size_bytes / 1e6:,.1f} MB. Make room, or choose another --save-dir."
            )

    def find_intact(self, name: str) -> tuple[Path, CheckpointSummary] | None:
        """Return the checkpoint of this name, or else its fallback, once it is verified.

        This changes no file. It raises an error if there are such files but all are damaged.
        """
        path = self.get_path(name)
        # Copying a folder often turns the .pt link into the only copy.
        fallbacks = [] if self.find_foreign_file(name) else [path.with_suffix(".pt")]
        fallbacks += [self.get_path(PREVIOUS)] if name == LAST else []
        first_error = None
        for candidate in filter(Path.exists, [path, *fallbacks]):
            try:
                summary = verify_checkpoint(candidate)
            except DamagedCheckpointError as error:
                first_error = first_error or error
                self._damaged_names.add(name)
                continue
            if candidate != path:
                logger.warning("%s Using %s.", first_error or f"{path} is missing.", candidate)
            return candidate, summary
        if first_error:
            raise first_error
        return None

    def verify_and_repair(self, name: str) -> CheckpointSummary | None:
        """Verify the checkpoint of this name, and copy its fallback there if that is needed."""
        intact, summary = self.find_intact(name) or (None, None)
        if intact and intact != self.get_path(name):
            with self.replace_file(name) as partial:
                shutil.copyfile(intact, partial)
        return summary

    def save(
        self,
        checkpoint: Checkpoint,
        extra_names: Sequence[str],
        *,
        optimizer_only_in_last: bool = False,
    ) -> None:
        """Save the checkpoint as `checkpoint_last`, and under each of `extra_names`.

        Only `checkpoint_best` holds the base of a LoRA run itself, so that it can be copied alone.
        """
        # Checkpoints in a folder without a last one would be taken for those of another run.
        if extra_names and not self.get_path(LAST).exists():
            self.save(checkpoint, [])
        base, other = self._store_base(checkpoint) if checkpoint.base_names else None, checkpoint
        if optimizer_only_in_last and checkpoint.training:
            other = replace(checkpoint, training=replace(checkpoint.training, optimizer={}))
        # checkpoint_last is replaced last, so a run that resumes from it has all the other files.
        with self.replace_file(LAST) as original:
            write_checkpoint(checkpoint, original, base=base)
            for name in extra_names:
                own_base = None if name == BEST else base
                with self.replace_file(name) as copy:
                    if other is checkpoint and own_base == base:
                        shutil.copyfile(original, copy)
                    else:
                        write_checkpoint(other, copy, base=own_base)

    @contextmanager
    def replace_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, whose content then replaces this checkpoint atomically.

        The old file is kept under another name, unless the new one supersedes it.
        """
        path, link = self.get_path(name), self.path / f"{name}.pt"
        with atomic_file(path) as partial:
            yield partial
            flush_to_disk(partial)  # before any existing file is moved
            self._make_room_for_link(link, path)
            if path.exists() and name in self._damaged_names:
                path.replace(path.with_suffix(".damaged"))
            elif path.exists():
                self._keep_unless_superseded(name, read_summary(partial))
                if name == LAST:
                    self._keep_as_previous(path)
        self._damaged_names.discard(name)
        with suppress(OSError):  # some file systems have no links, and only scripts need them
            link.unlink(missing_ok=True)
            link.symlink_to(path.name)

    def _store_base(self, checkpoint: Checkpoint) -> Path:
        """Return the file of the frozen weights, which stay the same while this process lives."""
        if not (self._base and self._base.exists()):
            tensors = select_base(checkpoint)
            if not is_intact(path := self.path / name_base(tensors)):
                with atomic_file(path) as partial:
                    write_container(partial, {}, tensors)
            self._base = path
        return self._base

    def _remove_temporary_files(self) -> None:
        """Delete the temporary files, ours and safetensors', of a save that was killed."""
        starts = ("checkpoint", "previous", "config", "base")
        ours = [f".{start}*{PARTIAL_SUFFIX}" for start in starts]
        leftovers = [path for pattern in ours for path in self.path.glob(pattern)]
        if leftovers:  # only then can such a file be from one of our saves
            leftovers += self.path.glob(".tmp??????")
        for leftover in leftovers:
            if leftover.is_file():
                leftover.unlink()

    def _keep_unless_superseded(self, name: str, successor: CheckpointSummary) -> None:
        """Give the checkpoint a second name with `.earlier`, unless `successor` supersedes it."""
        path = self.get_path(name)
        old = _read_summary_or_none(path)
        if old and supersedes(successor, old, name):
            return
        label = f"{name}.earlier_{old.num_updates}" if old else f"{name}.earlier"
        for number in count():
            kept = self.get_path(f"{label}.{number}" if number else label)
            if not os.path.lexists(kept):
                break
            if old and _read_summary_or_none(kept) == old:
                return
        try:
            os.link(path.resolve(), kept)
        except OSError:  # some file systems have no hard links
            with atomic_file(kept) as partial:
                shutil.copyfile(path, partial)
        logger.info("the earlier %s is kept as %s", name, kept)

    def _make_room_for_link(self, link: Path, target: Path) -> None:
        """Rename a real file that has the link's name, unless it is only a copy of the target."""
        if link.is_symlink() or not link.exists():
            return
        with suppress(DataError):
            if read_summary(link) == read_summary(target):
                return
        label = "fairseq" if is_pickled(link) else "earlier"
        paths = (link.with_suffix(f".{label}{number or ''}.pt") for number in count())
        kept = link.rename(next(path for path in paths if not path.exists()))
        logger.info("%s is renamed to %s, since a link needs its name", link, kept.name)

    def _keep_as_previous(self, last: Path) -> None:
        """Make `last` the previous checkpoint, by a hard link so that it is never missing."""
        temporary = source = self.path / f".previous{PARTIAL_SUFFIX}"
        try:
            os.link(last, temporary)
        except OSError:  # some file systems have no hard links
            source = last
        source.replace(self.get_path(PREVIOUS))
        # The rename does nothing if a killed save has left both names on one file.
        temporary.unlink(missing_ok=True)


def is_open_at(file: BinaryIO, path: Path) -> bool:
    """Return whether the path still leads to this open file."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


def _read_summary_or_none(path: Path) -> CheckpointSummary | None:
    try:
        return read_summary(path)
    except DataError:
        return None


def _is_our_lock(content: bytes) -> bool:
    return not content or bool(re.fullmatch(rb"[0-9a-f]{32}", content))


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        logger.warning("%s cannot be locked, so make sure that no other job uses it.", file.name)
    return True
