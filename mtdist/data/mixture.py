"""This module mixes corpora: it says how often each is read, and which pairs an epoch draws."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from mtdist.data.corpus import CorpusPart, Indices
from mtdist.errors import ConfigError

MAX_PAIRS_PER_EPOCH = 2**31


def compute_repeats(
    sizes: Sequence[int], weights: Sequence[float], temperature: float
) -> list[float]:
    """Return how often an epoch reads each corpus. Before weights, the largest is read once."""
    exponent, largest = 1 - 1 / temperature, max(sizes)
    # Rounding keeps the result the same on machines whose `pow` differs in the last bit.
    repeats = [
        float(f"{weight * (largest / size) ** exponent:.6g}")
        for size, weight in zip(sizes, weights, strict=True)
    ]
    total = sum(size * count for size, count in zip(sizes, repeats, strict=True))
    if not 1 <= total <= MAX_PAIRS_PER_EPOCH:
        raise ConfigError(
            f"With these weights an epoch has {total:,.0f} pairs, but it must have from 1 to "
            f"{MAX_PAIRS_PER_EPOCH:,}. A weight says how often an epoch reads a corpus."
        )
    return repeats


def draw_epoch(parts: Sequence[CorpusPart], usable: Indices, seed: int, epoch: int) -> Indices:
    """Return the pairs of one epoch, with repetitions. `usable` is sorted.

    Each part is read as an endless series of shuffled passes, of which each epoch takes the next
    stretch. So no pair is read again before all others of its part were.
    """
    ends = np.searchsorted(usable, list(accumulate(part.size for part in parts[:-1])))
    drawn = []
    for number, (part, pairs) in enumerate(zip(parts, np.split(usable, ends), strict=True)):
        size = len(pairs)
        start, end = (math.ceil(epochs * part.repeats * size) for epochs in (epoch - 1, epoch))
        while start < end:
            passes_done, offset = divmod(start, size)
            count = min(end - start, size - offset)
            if count < size:  # a whole pass needs no order
                order = np.random.default_rng([seed, number, passes_done]).permutation(size)
                drawn.append(pairs[order[offset : offset + count]])
            else:
                drawn.append(pairs)
            start += count
    return np.concatenate(drawn) if drawn else usable[:1]
