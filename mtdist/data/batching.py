"""This module cuts a corpus into batches.

An epoch's batches depend only on the corpus, the limits, the seed and the epoch's number.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mtdist.data.corpus import Indices, ParallelCorpus
from mtdist.data.mixture import draw_epoch

Lengths = NDArray[np.integer]


@dataclass(frozen=True)
class BatchLimits:
    """These limits bound the size of a batch. None means no limit."""

    max_tokens: int | None
    """The limit on the number of sentences times the longest length, as fairseq counts tokens."""
    max_sentences: int | None = None
    multiple: int = 1
    """A batch that is cut short by a limit keeps a multiple of this many sentences."""

    @classmethod
    def from_flags(
        cls, max_tokens: int | None, batch_size: int | None, multiple: int, default_tokens: int
    ) -> "BatchLimits":
        """Return the limits that the flags set. `default_tokens` applies only if they set none."""
        return cls(max_tokens or (None if batch_size else default_tokens), batch_size, multiple)

    def with_token_limit(self, max_tokens: int | None) -> "BatchLimits":
        """Return these limits, with the one on tokens lowered to `max_tokens` if that is given."""
        lowest = min(filter(None, (self.max_tokens, max_tokens)), default=None)
        return replace(self, max_tokens=lowest)

    def allow(self, corpus: ParallelCorpus, pairs: Indices) -> bool:
        """Return whether a batch of these pairs is within the limits."""
        sizes = (
            (count_padded_tokens(corpus, pairs), self.max_tokens),
            (len(pairs), self.max_sentences),
        )
        return all(size <= limit for size, limit in sizes if limit)


@dataclass(frozen=True)
class EpochPlan:
    """These settings decide an epoch's micro-batches. A checkpoint stores them to resume."""

    corpus_fingerprint: str
    seed: int
    limits: BatchLimits
    max_source_length: int
    max_target_length: int

    def find_usable_pairs(self, corpus: ParallelCorpus) -> Indices:
        """Return the indices of the pairs that have text on both sides and are not too long."""
        source, target = corpus.source.lengths, corpus.target.lengths
        has_text = (source > 1) & (target > 1)  # the end-of-sentence id is always there
        fits = (source <= self.max_source_length) & (target <= self.max_target_length)
        return np.flatnonzero(has_text & fits)

    def make_micro_batches(self, corpus: ParallelCorpus, epoch: int) -> list[Indices]:
        """Return micro-batches that hold each usable pair once, or as often as a mixture says.

        Every epoch has batches of about the same shapes, with other pairs and in another order.
        """
        generator = np.random.default_rng([self.seed, epoch])
        pairs = self.find_usable_pairs(corpus)
        if corpus.is_mixture:
            pairs = draw_epoch(corpus.parts, pairs, self.seed, epoch)
        generator.shuffle(pairs)
        batches = batch_pairs(corpus, pairs, self.limits, evenly=True)
        return [batches[index] for index in generator.permutation(len(batches))]


def find_fitting_pairs(corpus: ParallelCorpus, max_source: int, max_target: int) -> Indices:
    """Return the indices of the pairs whose source and target are within these lengths."""
    return np.flatnonzero(
        (corpus.source.lengths <= max_source) & (corpus.target.lengths <= max_target)
    )


def batch_pairs(
    corpus: ParallelCorpus, pairs: Indices, limits: BatchLimits, *, evenly: bool = False
) -> list[Indices]:
    """Batch pairs of similar lengths as fairseq does. Pairs of equal lengths keep their order.

    `evenly` sorts first by the longer side, which is what the limit counts. That fills all batches
    about equally, so no rank waits long for another's.
    """
    source, target = (_downcast(side.lengths[pairs]) for side in (corpus.source, corpus.target))
    longer = np.maximum(source, target)
    order = np.lexsort((target, source, longer) if evenly else (target, source))
    return _cut_into_batches(pairs[order], longer[order], limits)


def count_padded_tokens(corpus: ParallelCorpus, pairs: Indices) -> int:
    """Return the size that `max_tokens` limits: the number of pairs times the longest side."""
    return len(pairs) * int(max(s.lengths[pairs].max() for s in (corpus.source, corpus.target)))


def batch_by_length(lengths: Lengths, limits: BatchLimits) -> list[Indices]:
    """Batch single sentences of similar lengths, as indices into `lengths`."""
    order = np.argsort(lengths, kind="stable")
    return _cut_into_batches(order, lengths[order], limits)


def _downcast(lengths: Lengths) -> Lengths:
    """Convert to the smallest integer type, since numpy sorts 8 and 16 bits in linear time."""
    return lengths.astype(np.min_scalar_type(lengths.max(initial=0)))


def _cut_into_batches(items: Indices, lengths: Lengths, limits: BatchLimits) -> list[Indices]:
    """Cut `items` into the longest batches that fit. An item over the limit is its own batch."""
    batches = []
    start = 0
    while start < len(items):
        size = min(len(items) - start, limits.max_sentences or len(items))
        if limits.max_tokens:
            window = lengths[start : start + min(size, limits.max_tokens // int(lengths[start]))]
            costs = np.maximum.accumulate(window) * np.arange(1, len(window) + 1)
            size = max(1, int(np.searchsorted(costs, limits.max_tokens, side="right")))
        if start + size < len(items) and size > limits.multiple:
            size -= size % limits.multiple
        batches.append(items[start : start + size])
        start += size
    return batches
