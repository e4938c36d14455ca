"""This module finds the file that a run is asked to start from, and refuses a missing one early.

The file is needed only while no node has a checkpoint. This module imports no torch, so that the
process which the user starts can use it.
"""

from pathlib import Path
from typing import Any, Protocol

from mtdist.checkpoint.file_types import is_hub_name
from mtdist.checkpoint.names import LAST, has_last_checkpoint
from mtdist.config.commands.train import TrainConfig
from mtdist.errors import DataError


class _Group(Protocol):
    """This protocol replaces `Group` here, since importing that class would import torch."""

    rank: int

    def all_gather_list(self, value: Any) -> list[Any]: ...


def find_requested_file(config: TrainConfig) -> Path | None:
    """Return the file that the flags name, unless naming it only asks the run to resume."""
    file = config.restore.finetune_from_model or config.restore.restore_file
    folder = config.checkpoints.save_dir
    own_paths = [folder / f"{LAST}.{suffix}" for suffix in ("pt", "safetensors")]
    # Scripts often pass `--restore-file checkpoint_last.pt`, which means the run's own.
    is_default_name = file == Path(f"{LAST}.pt") and not config.restore.finetune_from_model
    if file and (
        file.resolve() in map(Path.resolve, own_paths) or (is_default_name and not file.exists())
    ):
        return None
    return file


def locate_file(file: Path, save_dir: Path) -> Path:
    """Return the path of `file`, which may be relative to the save folder as in old scripts."""
    return file if file.exists() or not (save_dir / file).exists() else save_dir / file


def make_missing_file_error(config: TrainConfig) -> DataError | None:
    """Return the error that a run without a checkpoint of its own would meet on this node."""
    restore, named = config.restore, find_requested_file(config)
    located = named and locate_file(named, config.checkpoints.save_dir)
    path = located or restore.finetune_from_model or restore.continue_once
    if path is None or path.exists() or is_hub_name(path):
        return None
    return DataError(f"Cannot read the checkpoint {path}: No such file or directory.")


def require_restore_file_in_group(config: TrainConfig, group: _Group) -> None:
    """Raise on all ranks if rank 0 lacks the file and no rank has a checkpoint to resume from."""
    missing = make_missing_file_error(config) if group.rank == 0 else None
    own = [missing and str(missing), has_last_checkpoint(config.checkpoints.save_dir)]
    errors, can_resume = zip(*group.all_gather_list(own), strict=True)
    if errors[0] and not any(can_resume):
        raise DataError(errors[0])
