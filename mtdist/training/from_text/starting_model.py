"""This module reads what a run from text takes over from the checkpoint that it starts from.

It imports torch, so the process that the user starts runs it only in a child.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from mtdist.checkpoint.file import Checkpoint, read_train_state_values
from mtdist.checkpoint.file_types import is_hub_name, is_pretrained
from mtdist.checkpoint.names import LAST, PREVIOUS
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values, flatten
from mtdist.errors import ConfigError, DataError
from mtdist.interop.loading import is_fairseq_file, load_training_options, load_with_data
from mtdist.training.saving.restore_file import find_requested_file, locate_file
from mtdist.training.saving.restoring import make_restore_request, was_applied
from mtdist.training.train_state import TrainState


def describe_starting_model(config: TrainConfig) -> Values | None:
    """Return the fields of a `StartingModel`, or None if the run starts from no checkpoint.

    The flags name it, unless the run's last checkpoint shows that they were applied once already.
    """
    torch.set_num_threads(1)  # a forked process cannot use its parent's threads
    folder, restore = config.checkpoints.save_dir, config.restore
    last, named = _describe_last(config), find_requested_file(config)
    if last and not _has_new_request(config, last["path"]):
        return last
    path = locate_file(named, folder) if named else last["path"] if last else None
    path = path or restore.finetune_from_model or restore.continue_once
    if path and (last or path.exists() or is_hub_name(path)):  # or another node may have the run
        return _describe(path, config, is_continued="optimizer" not in restore.resets)
    return None


def _describe_last(config: TrainConfig) -> Values | None:
    for name in (f"{LAST}.safetensors", f"{PREVIOUS}.safetensors", f"{LAST}.pt"):
        with suppress(DataError):  # the worker reports a damaged file, and looks on the other nodes
            return _describe(config.checkpoints.save_dir / name, config, is_continued=True)
    return None


def _has_new_request(config: TrainConfig, last: Path) -> bool:
    if not (request := make_restore_request(config)):
        return False
    values = {} if is_fairseq_file(last) else read_train_state_values(last)
    applied = TrainState.from_values(values).restores if values else []
    return not was_applied(request, config.checkpoints.save_dir, applied)


def _describe(path: Path, config: TrainConfig, *, is_continued: bool) -> Values:
    is_new_run = bool(config.restore.finetune_from_model) and not is_continued
    if is_pretrained(path) and not is_new_run:
        raise ConfigError(f"{path} holds no run to continue. Use --finetune-from-model.")
    checkpoint = _load(path, config)
    model, spec = flatten(checkpoint.model_config), checkpoint.pretrained
    if spec:
        model = {name: model[name] for name in spec.list_options()}
    if is_new_run:  # which merges any adapters
        model["lora_rank"] = 0
    return {
        "path": path,
        "model": model,
        "pretrained": spec,
        "is_new_run": is_new_run,
        "options": load_training_options(path) if is_continued else {},
        "language_pairs": list(checkpoint.tokenizer.language_pairs),
        "tokenizer_files": checkpoint.tokenizer.to_files(),
    }


def _load(path: Path, config: TrainConfig) -> Checkpoint:
    """Load a model under its own languages, or under the run's if fairseq has recorded none."""
    load = partial(load_with_data, path, None, with_weights=False)
    try:
        return load(None, None)[0]
    except ConfigError:
        return load(config.inputs.source_lang, config.inputs.target_lang)[0]
