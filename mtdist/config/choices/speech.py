"""This module chooses the options for fine-tuning a speech model, whose batches count clips."""

import math

from mtdist.config.choices.facts import CorpusSize, Hardware, drop_given
from mtdist.config.choices.pretrained import Advice, choose_finetuning_options
from mtdist.config.options import Values

_CLIPS_IN_A_MICRO_BATCH = 2  # whisper-small then fits on a card of 11 GB, in fp32
_MICRO_BATCHES = {1000: 2, 50_000: 8, math.inf: 16}  # by the most clips in the corpus


def choose_speech_options(
    size: CorpusSize, hardware: Hardware, given: Values, model: Values, advice: Advice
) -> Values:
    """Choose all options but the data's. `advice` comes from the model's family."""
    choices: Values = {} if "max_tokens" in given else {"batch_size": _CLIPS_IN_A_MICRO_BATCH}
    if "update_freq" not in given:
        count = next(count for limit, count in _MICRO_BATCHES.items() if size.pairs <= limit)
        ranks = hardware.world_size
        choices["micro_batches_per_update"] = math.ceil(count / ranks) * ranks
    choices = choose_finetuning_options(size, hardware, choices | given, model, advice) | choices
    if "eval_bleu_args" in choices:
        choices["eval_bleu_args"] = {"beam": 1}  # a clip's length says nothing about its text's
    if choices.get("best_checkpoint_metric") in ("bleu", "chrf"):
        error_rate = "wer" if size.has_spaces else "cer"
        choices["best_checkpoint_metric"] = "chrf" if advice.translates_speech else error_rate
    return drop_given(choices, given)
