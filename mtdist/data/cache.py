"""This module keeps folders of derived data, each under a hash of all that it was made from."""

import fcntl
import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mtdist.errors import DataError, describe_os_error
from mtdist.files import PARTIAL_SUFFIX, flush_to_disk

UNUSED_DAYS = 30
"""An entry that no run has used for this long is deleted."""

_LISTING = ".sizes.json"


class Cache:
    """A cache holds users' text, so only its owner may enter it. Entries never change."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "text"
        with self._explain_errors():
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.chmod(0o700)

    def get(self, kind: str, key: object, build: Callable[[Path], None]) -> Path:
        """Return the entry for `key`, which JSON can hold. If need be, `build` fills it first."""
        description = json.dumps([_describe_code(), key], sort_keys=True)
        entry = self._folder / f"{kind}-{hashlib.sha256(description.encode()).hexdigest()[:24]}"
        if not _is_complete(entry):
            with self.make_scratch_folder() as staging:
                build(staging)
                _commit(staging, entry)
        _mark_as_used(entry)
        return entry

    @contextmanager
    def make_scratch_folder(self) -> Iterator[Path]:
        """Yield an empty folder that is deleted after the block, or by `prune` after a crash."""
        with self._explain_errors():
            folder = Path(tempfile.mkdtemp(PARTIAL_SUFFIX, ".", self._folder))
            try:
                with _lock(folder, fcntl.LOCK_SH):
                    yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def prune(self) -> None:
        """Delete what killed processes left behind, and the entries that have long been unused."""
        for entry in self._folder.iterdir():
            # A new scratch folder is not locked yet.
            limit = 60 if entry.name.endswith(PARTIAL_SUFFIX) else UNUSED_DAYS * 86_400
            with suppress(OSError):  # the entry is in use, or another process has deleted it
                if time.time() - entry.stat().st_mtime > limit:
                    with _lock(entry, fcntl.LOCK_EX):
                        shutil.rmtree(entry)

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # the log's reader has gone
            raise
        except OSError as error:
            raise DataError(
                f"Cannot write to the cache in {self._folder}: {describe_os_error(error)}. "
                "Choose another --cache-dir."
            ) from None


def keep_in_use(entry: Path, owner: object) -> None:
    """Keep an entry from being pruned for as long as `owner` lives, since a run may take months."""
    stack = ExitStack()
    stack.enter_context(_lock(entry, fcntl.LOCK_SH))
    weakref.finalize(owner, stack.close)
    _mark_as_used(entry)


def _mark_as_used(entry: Path) -> None:
    """Keep an entry from being pruned for another `UNUSED_DAYS`."""
    with suppress(OSError):
        os.utime(entry)


@functools.cache
def _describe_code() -> list[str]:
    """Identify the code that builds entries, which can change while the version stays the same."""
    package = Path(__file__).parents[1]
    files = sorted(file for name in ("data", "text") for file in (package / name).rglob("*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    return [digest.hexdigest(), importlib.metadata.version("sentencepiece")]


def _commit(staging: Path, entry: Path) -> None:
    """Make `staging` the entry, unless another process has finished the same work first."""
    sizes = {file.name: file.stat().st_size for file in staging.iterdir()}
    (staging / _LISTING).write_text(json.dumps(sizes))
    for file in staging.iterdir():
        if not file.is_symlink():
            flush_to_disk(file)
    if entry.exists() and not _is_complete(entry):
        shutil.rmtree(entry, ignore_errors=True)
    try:
        staging.rename(entry)
    except OSError:
        if not _is_complete(entry):
            raise


def _is_complete(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / _LISTING).read_bytes())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


@contextmanager
def _lock(folder: Path, mode: int) -> Iterator[None]:
    """Hold a lock on a folder, without waiting. Only an exclusive lock is an error to miss."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(*([OSError] if mode == fcntl.LOCK_SH else [])):
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
