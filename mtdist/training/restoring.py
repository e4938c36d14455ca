"""`--restore-file`, `--finetune-from-model` and `--reset-*`, each applied once.

A run records the requests that it has followed. So the same command, run again or restarted by
its supervisor, resumes from the run's own checkpoints.
"""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from mtdist.checkpoint.file import Checkpoint, TrainingState
from mtdist.checkpoint.folder import SaveFolder
from mtdist.checkpoint.loading import is_fairseq_file, load_checkpoint
from mtdist.checkpoint.names import LAST
from mtdist.config.checkpoints import RESETS
from mtdist.config.train import TrainConfig
from mtdist.errors import DataError
from mtdist.training.inputs import TrainingData
from mtdist.training.progress import Progress, Restore

logger = logging.getLogger(__name__)


def requested(config: TrainConfig, folder: SaveFolder) -> Restore | None:
    """What the flags ask for, unless that is only to resume."""
    file = config.restore.finetune_from_model or config.restore.restore_file
    own_names = [folder.path / f"{LAST}.{suffix}" for suffix in ("pt", "safetensors")]
    if file == Path(f"{LAST}.pt") or (file and file.resolve() in map(Path.resolve, own_names)):
        file = None
    resets = config.restore.resets
    return Restore(str(file) if file else None, resets) if file or resets else None


def restored(
    config: TrainConfig, data: TrainingData, folder: SaveFolder, own: Checkpoint | None
) -> Checkpoint | None:
    """The checkpoint to start from in place of `own`, the run's last, if there is one to."""
    request = requested(config, folder)
    history = Progress.from_values(own.training.progress).restores if own and own.training else []
    path = _locate(request.file, folder) if request and request.file else None
    if request and _was_followed(request, path, history):
        logger.info("%s: done once already, so the run resumes", _as_flags(request))
        return None
    resets = request.resets if request else []
    if own is None and (fairseqs_last := folder.fairseq_file(LAST)):
        if config.restore.finetune_from_model:  # fairseq has followed that request
            path, resets = None, []
        path = path or fairseqs_last
    if path is None and not (own and resets):
        return None

    checkpoint = _load(path, data) if path else own
    assert checkpoint
    progress, state = _progress_of(checkpoint, path, data), checkpoint.training
    if not (state and state.optimizer) and "optimizer" not in resets:
        logger.warning("%s has no optimizer state, so the update count starts again", path)
        resets = [*resets, "optimizer"]
    progress.reset(resets, data.plan(epoch=1))
    followed = replace(request or Restore(None, []), sha256=_sha256(path) if path else None)
    progress.restores = [*history, followed]
    logger.info("starting from %s; reset: %s", path or LAST, ", ".join(resets) or "nothing")
    training = TrainingState(
        run_id=_run_id(checkpoint, path, own, folder, config),
        options=state.options if state else {},
        progress=progress.as_values(),
        optimizer=state.optimizer if state and "optimizer" not in resets else {},
    )
    return replace(checkpoint, training=training)


def _was_followed(request: Restore, path: Path | None, history: list[Restore]) -> bool:
    """The file may be gone, overwritten by the run itself, or spelled in another way."""
    alike = [earlier for earlier in history if earlier.resets == request.resets]
    if any(earlier.file == request.file for earlier in alike):
        return True
    return bool(alike and path and path.is_file() and _sha256(path) in {e.sha256 for e in alike})


def _locate(file: str, folder: SaveFolder) -> Path:
    # Until 2019, fairseq looked for --restore-file in the save folder.
    return (
        Path(file)
        if Path(file).exists() or not (folder.path / file).exists()
        else folder.path / file
    )


def _load(path: Path, data: TrainingData) -> Checkpoint:
    return load_checkpoint(path, data.vocabularies, for_training=True)


def _progress_of(checkpoint: Checkpoint, path: Path | None, data: TrainingData) -> Progress:
    if checkpoint.training is None:
        return Progress(data.plan(epoch=1))
    stored = checkpoint.training.progress
    if not (path and is_fairseq_file(path)):
        return Progress.from_values(stored)
    if stored["iterations_in_epoch"]:
        logger.info(
            "fairseq orders batches in its own way, so epoch %d begins again", stored["epoch"]
        )
    return Progress(
        data.plan(stored["epoch"]),
        epoch=stored["epoch"],
        num_updates=stored["num_updates"],
        loss_scale=stored["loss_scale"],
    )


def _run_id(
    source: Checkpoint,
    path: Path | None,
    own: Checkpoint | None,
    folder: SaveFolder,
    config: TrainConfig,
) -> str:
    """That of the folder's run if the restore stays within it, or else none yet."""
    source_run = source.training.run_id if source.training else ""
    is_in_folder = path is None or path.resolve().parent == folder.path.resolve()
    if own is None or own.training is None:
        return source_run if is_in_folder else ""
    # An average of the run's checkpoints belongs to no run, but lies among them.
    is_average = is_in_folder and source.training is None
    if source_run != own.training.run_id and not is_average and not config.checkpoints.no_save:
        raise DataError(
            f"{folder.path} holds a run that did not start from {path}, and would be overwritten."
            "\nChoose another --save-dir, or drop the flag to resume that run."
        )
    return own.training.run_id


def _as_flags(request: Restore) -> str:
    if request.file and request.resets == list(RESETS):
        return f"fine-tuning {request.file}"
    flags = [f"--reset-{reset.replace('_', '-')}" for reset in request.resets]
    return " ".join([f"--restore-file {request.file}", *flags] if request.file else flags)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
