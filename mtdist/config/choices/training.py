"""This module chooses the options that follow from the tokenized text, each from those before."""

from mtdist.config.choices.facts import CorpusSize, Hardware, drop_given
from mtdist.config.choices.length import count_planned_tokens, estimate_length
from mtdist.config.choices.model import choose_regularization, choose_shape
from mtdist.config.choices.optimization import choose_batch, choose_optimizer, choose_schedule
from mtdist.config.choices.tiers import choose_tier, count_affordable_tokens
from mtdist.config.choices.validation import choose_retention, choose_validation
from mtdist.config.options import Values

_MIN_EPOCHS_TO_OVERFIT = 10
_RDROP_COST = 1.8  # R-Drop computes every pair twice, after the first fifth of the run


def choose_training_options(
    size: CorpusSize, hardware: Hardware, given: Values, trained_model: Values | None = None
) -> Values:
    """Choose all options but the data's. `trained_model` holds those of a model to fine-tune."""
    is_finetuning = trained_model is not None
    tier = choose_tier(size, hardware, given, is_finetuning=is_finetuning)
    # Muon, R-Drop and int8 were measured only in the small tiers, trained from scratch.
    is_own_recipe = not (tier.is_published or is_finetuning or "arch" in given)

    planned = count_planned_tokens(tier, size, given)
    affordable = count_affordable_tokens(tier, hardware, given)
    overfits = min(planned, affordable / _RDROP_COST) >= _MIN_EPOCHS_TO_OVERFIT * size.tokens
    choices = choose_regularization(tier, given, overfits=overfits, may_use_rdrop=is_own_recipe)
    choices |= trained_model or choose_shape(tier, given)
    if is_own_recipe:
        choices["precision"] = "auto" if hardware.has_gpus else "int8"

    width = (choices | given)["encoder_embed_dim"]
    choices |= choose_optimizer(
        tier, width, given, prefers_muon=is_own_recipe, is_finetuning=is_finetuning
    )
    tokens = max(1, min(planned, affordable / (_RDROP_COST if choices["rdrop_alpha"] else 1)))
    choices |= choose_batch(tier, tokens, hardware.world_size, given)

    length = estimate_length(tier, size, hardware.world_size, tokens, choices | given)
    choices |= choose_schedule(tier, length, given, is_finetuning=is_finetuning)
    choices |= choose_validation(size, length, given) | choose_retention(given)
    return drop_given(choices, given)
