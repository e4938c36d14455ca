"""This module chooses when to validate, by which score, and which checkpoints to keep."""

from mtdist.config.choices.facts import CorpusSize
from mtdist.config.choices.length import RunLength
from mtdist.config.options import Values

_VALIDATIONS_IN_A_RUN = 12
_MIN_UPDATES_WITHIN_EPOCH, _MAX_UPDATES_BETWEEN = 100, 2000
_MIN_PAIRS_FOR_BLEU = 10_000  # a model of fewer pairs matches too few 4-grams for a steady BLEU


def choose_validation(size: CorpusSize, length: RunLength, given: Values) -> Values:
    """Choose the intervals of validation, and the score that picks the best checkpoint."""
    if given.get("disable_validation"):
        return {}
    return _choose_intervals(length, given) | {
        "eval_bleu": True,
        "eval_bleu_args": {"beam": 1, "max_len_a": 2, "max_len_b": 20},
        "best_checkpoint_metric": _choose_metric(size, given),
        "max_tokens_valid": max(4096, given.get("max_tokens", 0)),
    }


def choose_retention(given: Values) -> Values:
    """Choose to keep few checkpoints, so that they do not fill the disk."""
    choices: Values = {"no_epoch_checkpoints": "keep_last_epochs" not in given}
    if "save_interval_updates" in given and "keep_interval_updates_pattern" not in given:
        choices["keep_interval_updates"] = 5
    return choices


def _choose_intervals(length: RunLength, given: Values) -> Values:
    """Validate after whole epochs, and also within those that last for several intervals."""
    updates = min(_MAX_UPDATES_BETWEEN, max(1, length.updates // _VALIDATIONS_IN_A_RUN))
    within_epoch = max(_MIN_UPDATES_WITHIN_EPOCH, updates)
    is_epoch_long = length.updates_per_epoch > 2 * within_epoch and "validate_interval" not in given
    return {
        "validate_interval": max(1, round(updates / length.updates_per_epoch)),
        "validate_interval_updates": within_epoch if is_epoch_long else 0,
    }


def _choose_metric(size: CorpusSize, given: Values) -> str:
    if not given.get("eval_bleu", True):
        return "loss"
    return "bleu" if size.has_spaces and size.pairs >= _MIN_PAIRS_FOR_BLEU else "chrf"
