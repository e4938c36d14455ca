"""fairseq's batches, in its order. With --max-len-a, what a sentence gets depends on its batch."""

import numpy as np
import torch

from mtdist.config.decoding import DEFAULT_MAX_TOKENS, DecodingConfig
from mtdist.data.batching import BatchLimits, Lengths, batch_by_length, batch_pairs
from mtdist.data.data_bin import ParallelCorpus
from mtdist.data.indexed import Indices, Sentences


def batch_limits(config: DecodingConfig, multiple: int = 1) -> BatchLimits:
    default = None if config.batch_size else DEFAULT_MAX_TOKENS
    return BatchLimits(config.max_tokens or default, config.batch_size, multiple)


def shuffled(count: int, seed: int) -> Indices:
    """The order in which fairseq takes sentences of equal lengths."""
    return np.random.RandomState(seed).permutation(count)


def batch_lines(lengths: Lengths, order: Indices, limits: BatchLimits) -> list[Indices]:
    return [order[batch] for batch in batch_by_length(lengths[order], limits)]


def batch_split(
    source: Sentences, target: Sentences | None, order: Indices, limits: BatchLimits
) -> list[Indices]:
    if target is None:
        batches = batch_lines(source.lengths, order, limits)
    else:
        batches = batch_pairs(ParallelCorpus("", source, target, ()), order, limits)
    if batches and len(last := batches[-1]) > limits.multiple and len(last) % limits.multiple:
        batches[-1:] = np.split(last, [len(last) - len(last) % limits.multiple])
    return [_longest_first(batch, source.lengths) for batch in batches]


def _longest_first(batch: Indices, lengths: Lengths) -> Indices:
    # torch's sort is not stable, and leaves equal lengths in the order that fairseq prints.
    order: Indices = torch.tensor(lengths[batch].tolist()).sort(descending=True).indices.numpy()
    return batch[order]
