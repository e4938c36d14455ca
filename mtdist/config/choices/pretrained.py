"""This module chooses the options for fine-tuning a pretrained model."""

from mtdist.config.choices.facts import CorpusSize, Hardware, drop_given
from mtdist.config.choices.length import count_planned_tokens, estimate_length
from mtdist.config.choices.optimization import choose_batch, choose_schedule
from mtdist.config.choices.tiers import Tier
from mtdist.config.choices.validation import choose_retention, choose_validation
from mtdist.config.options import Values

_EPOCHS, _MIN_UPDATES, _MAX_UPDATES = 4, 100, 50_000
_SMALL_BATCH, _LARGE_BATCH, _LARGE_CORPUS_TOKENS = 2048, 8192, 10e6
_MICRO_BATCH = 1024  # a 600M model then fits on a card of 11 GB
_LORA_RATE_FACTOR, _MAX_LORA_RATE = 10, 1e-3
_MAX_WARMUP_UNDER_TIME_LIMIT = 50  # the model's speed is not known yet


def choose_finetuning_options(
    size: CorpusSize, hardware: Hardware, given: Values, model: Values, full_rate: float
) -> Values:
    """Choose all options but the data's. `full_rate` is the family's for training all weights."""
    batch = _LARGE_BATCH if size.tokens > _LARGE_CORPUS_TOKENS else _SMALL_BATCH
    updates = min(_MAX_UPDATES, max(_MIN_UPDATES, _EPOCHS * size.tokens_per_epoch // batch))
    tier = Tier(0, (0, 0), 0, 0, 0, batch, batch // _MICRO_BATCH, updates)  # it gives no shape
    tokens = count_planned_tokens(tier, size, given)

    has_adapters = (model | given)["lora_rank"]
    choices: Values = model | {
        "optimizer": "adam",
        "lr": [min(_MAX_LORA_RATE, _LORA_RATE_FACTOR * full_rate) if has_adapters else full_rate],
        "adam_betas": [0.9, 0.98],
        "clip_norm": 1.0,
        "label_smoothing": 0.0 if given.get("criterion") == "cross_entropy" else 0.1,
        "no_save_optimizer_state": True,  # checkpoint_best is then a third of the size
    }
    choices |= choose_batch(tier, tokens, hardware.world_size, given)
    length = estimate_length(tier, size, hardware.world_size, tokens, choices | given)
    choices |= choose_schedule(tier, length, given, is_finetuning=True)
    if given.get("stop_time_hours"):
        choices["warmup_updates"] = min(choices["warmup_updates"], _MAX_WARMUP_UNDER_TIME_LIMIT)
    # A pretrained model matches enough 4-grams for a steady BLEU, however few the pairs.
    choices |= choose_validation(size._replace(pairs=CorpusSize().pairs), length, given)
    return drop_given(choices | choose_retention(given), given)
