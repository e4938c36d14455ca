"""This module estimates the length of a run, in tokens, updates and epochs."""

import math
from typing import NamedTuple

from mtdist.config.choices.facts import CorpusSize
from mtdist.config.choices.tiers import Tier
from mtdist.config.options import Values

_MAX_EPOCHS = 100
_PADDING_FACTOR = 1.08  # padding counts towards --max-tokens


class RunLength(NamedTuple):
    """This tuple estimates the length of a run."""

    own_epochs: int
    """The number of epochs that the run takes if the user sets no end."""
    updates: int
    updates_per_epoch: int


def count_planned_tokens(tier: Tier, size: CorpusSize, given: Values) -> int:
    """Estimate how many tokens the run trains on if no time limit stops it."""
    by_epochs = given.get("max_epoch", 0) * size.tokens_per_epoch
    by_updates = given.get("max_update", 0) * tier.batch_tokens
    own = min(tier.run_tokens, _MAX_EPOCHS * size.tokens_per_epoch)
    return _find_earliest(by_epochs, by_updates) or own


def estimate_length(
    tier: Tier, size: CorpusSize, world_size: int, tokens: float, options: Values
) -> RunLength:
    """Estimate the length of a run on `tokens` tokens. `options` must include the batch's."""
    batch = _estimate_batch_tokens(size, world_size, options)
    epoch = size.tokens_per_epoch * _PADDING_FACTOR
    own_epochs = min(_MAX_EPOCHS, max(1, round(tier.run_tokens / epoch)))
    per_epoch, by_tokens = math.ceil(epoch / batch), math.ceil(tokens / batch)
    updates = _find_earliest(
        options.get("max_update", 0),
        options.get("max_epoch", 0) * per_epoch,
        by_tokens if options.get("stop_time_hours") else 0,
    )
    return RunLength(own_epochs, updates or by_tokens, per_epoch)


def _estimate_batch_tokens(size: CorpusSize, world_size: int, options: Values) -> float:
    by_frequency = world_size * options.get("update_freq", [1])[0]
    micro_batches: int = options.get("micro_batches_per_update") or by_frequency
    by_sentences: float = options.get("batch_size", math.inf) * size.tokens / size.pairs
    return micro_batches * min(by_sentences, float(options.get("max_tokens", math.inf)))


def _find_earliest(*limits: int) -> int:
    """Return the lowest of the limits. As in the flags, 0 stands for no limit."""
    return min(filter(None, limits), default=0)
