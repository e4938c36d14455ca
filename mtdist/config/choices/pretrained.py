"""This module chooses the options for fine-tuning a pretrained model."""

import math
from typing import NamedTuple

from mtdist.config.choices.facts import CorpusSize, Hardware, drop_given
from mtdist.config.choices.length import count_planned_tokens, estimate_length
from mtdist.config.choices.optimization import choose_batch, choose_schedule
from mtdist.config.choices.tiers import Tier
from mtdist.config.choices.validation import choose_retention, choose_validation
from mtdist.config.options import Values

_EPOCHS, _MIN_UPDATES, _MAX_UPDATES = 4, 100, 50_000
_BATCHES = {1e6: 1024, 10e6: 2048, math.inf: 8192}  # by the most target tokens in the corpus
_MIN_LORA_BATCH_PER_RANK = 2048  # beside this much work, a link of 100 Mbit/s costs little
_LORA_RATE_FACTOR, _MAX_LORA_RATE = 10, 3e-3
_MAX_WARMUP_UNDER_TIME_LIMIT = 50  # the model's speed is not known yet


class Advice(NamedTuple):
    """This tuple holds what the choices know about a pretrained model and its task."""

    full_rate: float
    """The learning rate for training all weights."""
    smoothing: float
    max_micro_batch: int = 1024
    """The most tokens in a pass."""
    translates_speech: bool = False
    """Whether the sources are speech in another language than that of their text."""


def choose_finetuning_options(
    size: CorpusSize, hardware: Hardware, given: Values, model: Values, advice: Advice
) -> Values:
    """Choose all options but the data's. `advice` comes from the model's family."""
    full_rate, smoothing = advice.full_rate, advice.smoothing
    batch = next(batch for limit, batch in _BATCHES.items() if size.tokens <= limit)
    if has_adapters := (model | given)["lora_rank"]:
        batch = max(batch, _MIN_LORA_BATCH_PER_RANK * min(2, hardware.world_size))
    updates = min(_MAX_UPDATES, max(_MIN_UPDATES, _EPOCHS * size.tokens_per_epoch // batch))
    micro_batches = max(2, batch // advice.max_micro_batch)  # so that one rank does as two would
    tier = Tier(0, (0, 0), 0, 0, 0, batch, micro_batches, updates)  # it gives no shape
    tokens = count_planned_tokens(tier, size, given)

    choices: Values = model | {
        "optimizer": "adam",
        "lr": [min(_MAX_LORA_RATE, _LORA_RATE_FACTOR * full_rate) if has_adapters else full_rate],
        "adam_betas": [0.9, 0.98],
        "clip_norm": 1.0,
        "label_smoothing": 0.0 if given.get("criterion") == "cross_entropy" else smoothing,
        "required_batch_size_multiple": 1,  # which fills micro-batches alike, so no rank waits
        "no_save_optimizer_state": True,  # checkpoint_best is then a third of the size
    }
    if has_adapters and hardware.world_size > 1 and given.get("precision") != "fp32":
        choices["grad_compress"] = "bf16"
    # A short run would get a smaller batch, of which the link would take too large a share.
    choices |= choose_batch(tier, math.inf if has_adapters else tokens, hardware.world_size, given)
    length = estimate_length(tier, size, hardware.world_size, tokens, choices | given)
    choices |= choose_schedule(tier, length, given, is_finetuning=True)
    if given.get("stop_time_hours"):
        choices["warmup_updates"] = min(choices["warmup_updates"], _MAX_WARMUP_UNDER_TIME_LIMIT)
    # A pretrained model matches enough 4-grams for a steady BLEU, however few the pairs.
    choices |= choose_validation(size._replace(pairs=CorpusSize().pairs), length, given)
    return drop_given(choices | choose_retention(given), given)
