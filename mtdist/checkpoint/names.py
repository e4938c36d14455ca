"""The stems of a save folder's checkpoints. They are fairseq's."""

import re

LAST, BEST, PREVIOUS = "checkpoint_last", "checkpoint_best", "checkpoint_last.previous"

# Each has one group: the epoch, the update, the score.
AFTER_EPOCH = re.compile(r"checkpoint(\d+)")
AFTER_UPDATE = re.compile(r"checkpoint_\d+_(\d+)")
AMONG_BEST = re.compile(r"checkpoint\.best_\w+?_(\d+\.?\d*)")


def after_epoch(epoch: int) -> str:
    return f"checkpoint{epoch}"


def after_update(epoch: int, update: int) -> str:
    return f"checkpoint_{epoch}_{update}"


def among_best(metric: str, value: float) -> str:
    return f"checkpoint.best_{metric}_{value:.4f}"


def is_managed(stem: str) -> bool:
    """Whether a run may overwrite or delete a file of this name."""
    patterns = (AFTER_EPOCH, AFTER_UPDATE, AMONG_BEST)
    return stem in (LAST, BEST, PREVIOUS) or any(p.fullmatch(stem) for p in patterns)
