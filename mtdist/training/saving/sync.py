"""This module makes all ranks agree on a run's checkpoints, without a shared disk.

Every rank must call each public function here, since they communicate.
"""

import logging
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

import torch
from pydantic import TypeAdapter

from mtdist.checkpoint.container import (
    DamagedCheckpointError,
    is_intact,
    open_container,
    verify_container,
)
from mtdist.checkpoint.file import (
    Checkpoint,
    CheckpointSummary,
    deserialize_checkpoint,
    read_checkpoint,
    serialize_checkpoint,
)
from mtdist.checkpoint.folder import SaveFolder
from mtdist.checkpoint.locks import SaveDirInUseError
from mtdist.checkpoint.names import BEST, KEPT_BEST_PATTERN, LAST, has_any_checkpoint
from mtdist.checkpoint.retention import find_rank_with_best_score
from mtdist.cluster.worker.group import Group
from mtdist.errors import DataError
from mtdist.files import atomic_file

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2**23
_SUMMARY: TypeAdapter[CheckpointSummary | None] = TypeAdapter(CheckpointSummary | None)

Heartbeat = Callable[[], None]
SummaryByRank = dict[int, CheckpointSummary]


def make_shared_id(group: Group) -> str:
    """Return a new random id, which is the same on every rank."""
    return str(group.all_gather_list(uuid.uuid4().hex)[0])


def open_save_folder(path: Path, group: Group, *, no_save: bool) -> SaveFolder:
    """Open this node's folder. Of the ranks that share a folder, the first becomes its writer.

    With `no_save`, no rank becomes a writer if any node's folder holds a checkpoint.
    """
    folder = SaveFolder(path)
    if no_save and any(group.all_gather_list(has_any_checkpoint(path))):
        return folder
    job_id = make_shared_id(group)
    for rank in range(group.world_size):
        if rank == group.rank:
            folder.try_to_become_writer(job_id)
        group.barrier()
    if folder.read_writer_job_id() != job_id:
        raise SaveDirInUseError(path)
    return folder


def synchronize_folders(folder: SaveFolder, group: Group, heartbeat: Heartbeat) -> bool:
    """Copy the newest last and best checkpoints to every node, and return whether there are any."""

    def verify_if_writer(name: str) -> CheckpointSummary | None:
        return folder.verify_and_repair(name) if folder.is_writer else None

    def gather(name: str) -> SummaryByRank:
        verify = partial(verify_if_writer, name)
        return _gather_summaries(verify, group, heartbeat, is_required=name == LAST)

    if not (last := gather(LAST)):
        return False
    own_names = [name for name in folder.read_summaries() if KEPT_BEST_PATTERN.fullmatch(name)]
    kept_names = sorted({name for names in group.all_gather_list(own_names) for name in names})
    # checkpoint_last is sent last, so a run that resumes from it has all the other files.
    by_name = {name: gather(name) for name in (*kept_names, BEST)} | {LAST: last}
    _require_one_run(by_name.values())
    for name, summaries in by_name.items():
        if summaries:
            _copy_to_all_folders(folder, name, summaries, group, heartbeat)
    group.barrier()  # ranks that share a folder wait for its writer
    return True


def read_newest_checkpoint(
    folder: SaveFolder, group: Group, heartbeat: Heartbeat
) -> Checkpoint | None:
    """Return the newest `checkpoint_last` of any node on every rank, without writing a file."""
    path = None

    def verify() -> CheckpointSummary | None:
        nonlocal path
        path, summary = folder.find_intact(LAST) or (None, None)
        return summary

    if not (summaries := _gather_summaries(verify, group, heartbeat, is_required=True)):
        return None
    _require_one_run([summaries])
    source = _find_newest_rank(summaries)
    if all(summaries.get(rank) == summaries[source] for rank in range(group.world_size)):
        assert path
        return read_checkpoint(path, for_training=True)
    checkpoint = read_checkpoint(path, for_training=True) if path and group.rank == source else None
    return broadcast_checkpoint(checkpoint, group, heartbeat, source)


def broadcast_checkpoint(
    checkpoint: Checkpoint | None, group: Group, heartbeat: Heartbeat, source: int = 0
) -> Checkpoint | None:
    """Return the checkpoint of rank `source` on every rank. The other ranks must pass None."""
    manifest, tensors = serialize_checkpoint(checkpoint) if checkpoint else (None, {})
    layouts = {name: (t.shape, str(t.dtype).removeprefix("torch.")) for name, t in tensors.items()}
    manifest, layouts = group.all_gather_list([manifest, layouts])[source]
    if manifest is None:
        return None
    for name, (shape, dtype) in layouts.items():
        if group.rank != source:
            tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype))
        # In chunks, so that a large matrix on a slow link shows progress and trips no timeout.
        for chunk in tensors[name].reshape(-1).view(torch.uint8).split(_CHUNK_BYTES):
            group.broadcast(chunk, source)
            heartbeat()
    return checkpoint or deserialize_checkpoint(manifest, tensors, f"Rank {source}'s checkpoint")


def _gather_summaries(
    verify: Callable[[], CheckpointSummary | None],
    group: Group,
    heartbeat: Heartbeat,
    *,
    is_required: bool,
) -> SummaryByRank:
    """Call `verify` on each rank, and return the summaries of the ranks with an intact file.

    With `is_required`, raise if some rank has a damaged file and no rank has an intact one.
    """
    own_summary, own_error = None, None
    try:
        own_summary = verify()
    except DamagedCheckpointError as error:
        own_error = str(error)
        logger.warning(own_error)
    heartbeat()
    reports = group.all_gather_list([_SUMMARY.dump_python(own_summary), own_error])
    summaries = {
        rank: summary
        for rank, (fields, _) in enumerate(reports)
        if (summary := _SUMMARY.validate_python(fields))
    }
    errors = [message for _, message in reports if message]
    if is_required and errors and not summaries:
        raise DataError(
            f"{errors[0]}\nNo node has an intact one. Copy an older checkpoint over it, or "
            "choose another --save-dir to start again."
        )
    return summaries


def _require_one_run(checkpoints: Iterable[SummaryByRank]) -> None:
    runs = {summary.run_id: rank for by_rank in checkpoints for rank, summary in by_rank.items()}
    if len(runs) > 1:
        found = ", ".join(f"run {run_id[:8]} on rank {rank}" for run_id, rank in runs.items())
        raise DataError(
            f"The save folders hold checkpoints of different runs: {found}. None was changed.\n"
            "Move away the run that should not go on, or choose another --save-dir."
        )


def _find_newest_rank(summaries: SummaryByRank) -> int:
    return max(summaries, key=lambda rank: summaries[rank].recency)


def _copy_to_all_folders(
    folder: SaveFolder, name: str, summaries: SummaryByRank, group: Group, heartbeat: Heartbeat
) -> None:
    """Send the newest file of this name, byte for byte, to each writer that lacks it."""
    source = _find_newest_rank(summaries)
    if name == BEST:  # a node that missed the best score may have saved a worse one later
        source = find_rank_with_best_score(summaries, reference=summaries[source])
    path, own_base = folder.get_path(name), None
    if group.rank == source:
        with open_container(path) as file:
            own_base = file.base_name
    is_receiver = folder.is_writer and summaries.get(group.rank) != summaries[source]
    receiving, base_names = zip(*group.all_gather_list([is_receiver, own_base]), strict=True)
    if not any(receiving):
        return
    if base_name := base_names[source]:
        base = folder.path / base_name
        replacement = atomic_file(base) if is_receiver and not is_intact(base) else None
        _send_file(base, "the frozen weights", source, replacement, group, heartbeat)
    replacement = folder.replace_file(name) if is_receiver else None
    description = f"update {summaries[source].num_updates}"
    _send_file(path, description, source, replacement, group, heartbeat)


def _send_file(
    path: Path,
    description: str,
    source: int,
    replacement: AbstractContextManager[Path] | None,
    group: Group,
    heartbeat: Heartbeat,
) -> None:
    """Send the file of rank `source` to each rank that has a `replacement` to write it to."""
    is_source = group.rank == source
    reports = group.all_gather_list([bool(replacement), path.stat().st_size if is_source else 0])
    receivers = ", ".join(str(rank) for rank, (receives, _) in enumerate(reports) if receives)
    if not receivers:
        return
    size = reports[source][1]
    logger.info(
        f"sending {path.stem} ({description}, {size / 1e6:.1f} MB) "
        f"from rank {source} to rank {receivers}"
    )
    with ExitStack() as stack:
        reader = stack.enter_context(path.open("rb")) if is_source else None
        received = stack.enter_context(replacement) if replacement else None
        writer = stack.enter_context(received.open("wb")) if received else None
        for offset in range(0, size, _CHUNK_BYTES):
            chunk = bytearray(min(_CHUNK_BYTES, size - offset))
            if reader:
                reader.readinto(chunk)
            group.broadcast(torch.frombuffer(chunk, dtype=torch.uint8), source)
            if writer:
                writer.write(chunk)
            heartbeat()
        if received and writer:
            writer.close()
            verify_container(received)
