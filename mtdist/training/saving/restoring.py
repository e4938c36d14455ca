"""This module applies `--restore-file`, `--finetune-from-model` and `--reset-*`, each only once.

A run records the requests that it has applied. So the same command, run again or restarted by its
supervisor, resumes from the run's own checkpoints.
"""

import hashlib
import logging
from dataclasses import asdict, replace
from pathlib import Path

from mtdist.checkpoint.file import Checkpoint, ResumeState, Score
from mtdist.checkpoint.folder import SaveFolder
from mtdist.checkpoint.names import LAST, is_checkpoint_name
from mtdist.config.commands.train import TrainConfig
from mtdist.config.sections.checkpoints import RESETS
from mtdist.errors import DataError
from mtdist.files import hash_file
from mtdist.interop.loading import load_for_training
from mtdist.text.directions import are_swapped, list_language_tags
from mtdist.text.tokenizer import Tokenizer
from mtdist.training.data import TrainingData
from mtdist.training.saving.adapting import adapt_pretrained
from mtdist.training.saving.restore_file import find_requested_file, locate_file
from mtdist.training.train_state import RestoreRequest, TrainState
from mtdist.training.validation.validator import make_score

logger = logging.getLogger(__name__)

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def make_restore_request(config: TrainConfig) -> RestoreRequest | None:
    """Return what the flags ask for, or None if they ask only to resume."""
    file, resets = find_requested_file(config), config.restore.resets
    return RestoreRequest(str(file) if file else None, resets) if file or resets else None


def read_train_state(checkpoint: Checkpoint, data: TrainingData) -> TrainState:
    """Return the checkpoint's state. Without a stored batch plan, its epoch is planned anew."""
    values = checkpoint.training.train_state if checkpoint.training else {}
    plan = values.get("plan") or asdict(data.plan(values.get("epoch", 1)))
    return TrainState.from_values(values | {"plan": plan})


def switch_to_other_data(train_state: TrainState, data: TrainingData) -> None:
    """End the current epoch and reset the patience, as a change of training data requires."""
    logger.warning(
        "the training data has changed, so a new epoch begins and the patience starts again"
    )
    if train_state.next_micro_batch:
        train_state.begin_next_epoch(data.plan(train_state.epoch + 1))
    train_state.reset_patience()


def restore_checkpoint(
    data: TrainingData,
    folder: SaveFolder,
    last: Checkpoint | None,
    fingerprints: list[str],
    *,
    is_restart: bool,
) -> Checkpoint | None:
    """Return the checkpoint that the flags ask to start from, or None to resume from `last`.

    `last` is the run's last checkpoint, and `fingerprints` identify the training shards.
    `is_restart` means that this job has trained already, so a changed file is no reason to stop.
    """
    config, request = data.config, make_restore_request(data.config)
    last_state = read_train_state(last, data) if last else None
    applied = last_state.restores if last_state else []
    # After a restart, rank 0 may be a node whose flags name another path, or none that exists.
    if request and ((is_restart and last) or was_applied(request, folder.path, applied)):
        if not is_restart:
            _require_unchanged_file(request, folder, applied)
        logger.info("%s: done once already, so the run resumes", _format_as_flags(request))
        return None

    path, resets = _choose_source(request, config, folder, has_last=last is not None)
    if path:
        source = _load(path, data, resets)
    elif last and resets:
        source = last
    else:
        return None
    origin = path or LAST
    if source.pretrained:
        is_new_run = bool(config.restore.finetune_from_model and resets)
        source = adapt_pretrained(source, data, origin, is_new_run=is_new_run)
    else:
        tokenizer = _adapt_tokenizer(source.tokenizer, data.tokenizer, resets, origin)
        source = replace(source, tokenizer=tokenizer)
    stored = source.training or ResumeState("", {}, {}, {})

    train_state = read_train_state(source, data)
    is_finetuning = {"dataloader", "optimizer"} <= set(resets)  # which resets epoch and patience
    if train_state.has_other_data(fingerprints) and not is_finetuning:
        switch_to_other_data(train_state, data)
    train_state.shard_fingerprints = fingerprints
    if not stored.optimizer and "optimizer" not in resets:
        logger.warning("%s has no optimizer state, so the update count starts again", origin)
        resets = [*resets, "optimizer"]
    train_state.reset(resets, data.plan(epoch=1))
    if train_state.has_exhausted_patience(config.optimization.patience):
        logger.info("that run had stopped early, so the patience starts again")
        train_state.reset_patience()
    if last_state and train_state.best is None:  # new scores must compare with none in the folder
        train_state.score_resets = max(train_state.score_resets, last_state.score_resets + 1)

    sha256 = _hash_model(path) if path != folder.find_foreign_file(LAST) else None
    train_state.restores = [*applied, replace(request or RestoreRequest(None, []), sha256=sha256)]
    logger.info("starting from %s; reset: %s", origin, ", ".join(resets) or "nothing")
    run_id = _choose_run_id(source, path, last, folder, config)
    optimizer = {} if "optimizer" in resets else stored.optimizer
    training = train_state.to_resume_state(run_id, stored.options, optimizer)
    return replace(source, training=training)


def _choose_source(
    request: RestoreRequest | None, config: TrainConfig, folder: SaveFolder, *, has_last: bool
) -> tuple[Path | None, list[str]]:
    """Return the file to read, or None for the run's last checkpoint, and the parts to reset."""
    named, resets = (_locate(request, folder.path), request.resets) if request else (None, [])
    if has_last:
        return named, resets
    base_model = config.restore.finetune_from_model
    if foreign_last := folder.find_foreign_file(LAST):
        # The trainer that saved this file has already applied any request to fine-tune.
        return (foreign_last, []) if base_model else (named or foreign_last, resets)
    return named or base_model or config.restore.continue_once, resets


def _load(path: Path, data: TrainingData, resets: list[str]) -> Checkpoint:
    """Load a checkpoint of any trainer, with the state that this run can continue from."""

    def make_first_split_score(value: float, bleu_tokenizer: str) -> Score:
        return make_score(value, data.valid[0], data.config, 0, bleu_tokenizer)

    scorer = make_first_split_score if data.valid else None
    with_optimizer = "optimizer" not in resets
    return load_for_training(
        path, data.config, data.tokenizer, scorer, with_optimizer=with_optimizer
    )


def _adapt_tokenizer(
    stored: Tokenizer, data_tokenizer: Tokenizer, resets: list[str], origin: object
) -> Tokenizer:
    """Return the stored tokenizer with the data's languages and new symbols, if their ids agree.

    Fine-tuning may go on to other languages. The same languages, swapped, are taken for a mistake.
    """
    old, new = stored.language_pairs, data_tokenizer.language_pairs
    if list_language_tags(old) and not list_language_tags(new):
        raise DataError(
            f"{origin} translates {stored.languages}, and reads the target language from a tag "
            "that a data-bin lacks.\nTrain it on the text itself, in place of the data-bin."
        )
    if "optimizer" in resets and set(old) != set(new) and not are_swapped(old, new):
        logger.warning(
            "fine-tuning a model of %s on %s", stored.languages, data_tokenizer.languages
        )
        stored = stored.with_languages(new)
    adapted = stored.with_new_symbols_of(data_tokenizer)
    adapted.require_same_ids(data_tokenizer, origin)
    return adapted


def _locate(request: RestoreRequest, save_dir: Path) -> Path | None:
    return locate_file(Path(request.file), save_dir) if request.file else None


def was_applied(request: RestoreRequest, save_dir: Path, applied: list[RestoreRequest]) -> bool:
    """Return whether an applied request had the same resets, and the same path or file content."""
    similar = [earlier for earlier in applied if earlier.resets == request.resets]
    if any(earlier.file == request.file for earlier in similar):
        return True
    path, hashes = _locate(request, save_dir), {earlier.sha256 for earlier in similar}
    return bool(hashes - {None} and _hash_model(path) in hashes - {None})


def _hash_model(path: Path | None) -> str | None:
    """Return the hash of a checkpoint, or of the weights in a folder, if there are any."""
    if path is None or not path.is_dir():
        return hash_file(path) if path and path.is_file() else None
    files = sorted(file for pattern in _WEIGHT_FILES for file in path.glob(pattern))
    return hashlib.sha256("".join(map(hash_file, files)).encode()).hexdigest() if files else None


def _require_unchanged_file(
    request: RestoreRequest, folder: SaveFolder, applied: list[RestoreRequest]
) -> None:
    """Refuse a path that the run has started from, if it holds another model by now."""
    path = _locate(request, folder.path)
    if path is None:
        return
    target = path.resolve()
    is_saved_by_run = target.parent == folder.path.resolve() and is_checkpoint_name(target)
    hashes = {earlier.sha256 for earlier in applied if earlier.resets == request.resets} - {None}
    if hashes and not is_saved_by_run and _hash_model(path) not in {*hashes, None}:
        raise DataError(
            f"{path} now holds another model than the one that the run in {folder.path} started "
            "from.\nChoose another --save-dir to start from the new one, or drop the flag to "
            "resume that run."
        )


def _choose_run_id(
    source: Checkpoint,
    path: Path | None,
    last: Checkpoint | None,
    folder: SaveFolder,
    config: TrainConfig,
) -> str:
    """Return the id of the folder's run if the restore stays within that run, or else ""."""
    source_run_id = source.training.run_id if source.training else ""
    is_in_folder = path is None or path.resolve().parent == folder.path.resolve()
    if last is None or last.training is None:
        return source_run_id if is_in_folder else ""
    # An average of the run's checkpoints belongs to no run, but lies among them.
    is_average = is_in_folder and source.training is None
    if source_run_id != last.training.run_id and not is_average and not config.checkpoints.no_save:
        raise DataError(
            f"{folder.path} holds a run that did not start from {path}, and would be overwritten."
            "\nChoose another --save-dir, or drop the flag to resume that run."
        )
    return last.training.run_id


def _format_as_flags(request: RestoreRequest) -> str:
    if request.file and request.resets == list(RESETS):
        return f"fine-tuning {request.file}"
    flags = [f"--reset-{reset.replace('_', '-')}" for reset in request.resets]
    return " ".join([f"--restore-file {request.file}", *flags] if request.file else flags)
