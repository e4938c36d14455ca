"""This module reads what a run from text takes over from the checkpoint that it starts from.

It imports torch, so the process that the user starts runs it only in a child.
"""

from pathlib import Path

import torch

from mtdist.checkpoint.names import LAST, PREVIOUS
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values, flatten
from mtdist.errors import DataError
from mtdist.interop.loading import load_checkpoint, load_training_options
from mtdist.text.tokenizer import LanguagePair
from mtdist.training.saving.restore_file import find_requested_file, locate_file


def describe_starting_model(config: TrainConfig) -> Values | None:
    """Return the fields of a `StartingModel`, or None if no checkpoint can be read.

    The run's own checkpoint comes before one that the flags name, which was applied once already.
    """
    torch.set_num_threads(1)  # a forked process cannot use its parent's threads
    folder, restore = config.checkpoints.save_dir, config.restore
    for name in (f"{LAST}.safetensors", f"{PREVIOUS}.safetensors", f"{LAST}.pt"):
        try:
            return _describe(folder / name, is_continued=True)
        except DataError:  # the worker reports a damaged file, and looks on the other nodes
            continue
    named = find_requested_file(config)
    path = locate_file(named, folder) if named else restore.finetune_from_model
    if (path := path or restore.continue_once) and path.exists():
        return _describe(path, is_continued="optimizer" not in restore.resets)
    return None


def _describe(path: Path, *, is_continued: bool) -> Values:
    checkpoint = load_checkpoint(path)
    language_pairs: list[LanguagePair] = list(checkpoint.tokenizer.language_pairs)
    return {
        "path": path,
        "model": flatten(checkpoint.model_config),
        "options": load_training_options(path) if is_continued else {},
        "language_pairs": language_pairs,
        "tokenizer_files": checkpoint.tokenizer.to_files(),
    }
