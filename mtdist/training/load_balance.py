"""This module splits an update's micro-batches to fit in memory, and assigns them to ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from mtdist.cluster.worker.group import Group
from mtdist.data.batching import BatchLimits, batch_pairs
from mtdist.data.corpus import Indices, ParallelCorpus


@dataclass(frozen=True)
class WorkItem:
    """A work item is one forward and backward pass, over a micro-batch or a slice of one."""

    pairs: Indices
    position: tuple[int, int]
    """The index of the micro-batch in the update and of the slice in it, which seed dropout."""
    weight: int = 1
    """The factor on the gradient. It is 0 for a dummy pass, which only joins the collectives."""


@dataclass(frozen=True)
class MicroBatchAssigner:
    """This class decides which passes of an update this rank computes."""

    group: Group
    limits: BatchLimits
    """The limits of a pass. They are below a micro-batch's only if a restart has lowered them."""
    needs_equal_passes: bool
    """Whether all ranks must run equally many passes, as sharded ones must to exchange weights."""

    def assign(
        self, corpus: ParallelCorpus, micro_batches: Sequence[Indices], speeds: Sequence[float] = ()
    ) -> list[WorkItem]:
        """Return this rank's passes. Ranks get equally many, unless their `speeds` are given."""
        ranks, rank = self.group.world_size, self.group.rank
        passes = [
            WorkItem(pairs, (index, number))
            for index, micro_batch in enumerate(micro_batches)
            for number, pairs in enumerate(self.split_to_fit(corpus, micro_batch))
        ]
        if speeds:
            return _assign_by_speed(corpus, passes, speeds)[rank]
        if len(passes) > ranks > 1:
            passes.sort(key=lambda work: -_count_tokens(corpus, work))
        # Dealing back and forth gives the rank with the largest pass the smallest one too.
        turns = cycle([*range(ranks), *reversed(range(ranks))])
        local_passes = [work for work in passes if next(turns) == rank]
        if self.needs_equal_passes and len(local_passes) < len(passes[::ranks]):
            local_passes.append(replace(passes[0], pairs=passes[0].pairs[:2], weight=0))
        return local_passes

    def split_to_fit(self, corpus: ParallelCorpus, micro_batch: Indices) -> list[Indices]:
        """Return the micro-batch in slices that are within the limits."""
        if self.limits.allow(corpus, micro_batch):
            return [micro_batch]
        return batch_pairs(corpus, micro_batch, replace(self.limits, multiple=1))


def count_tokens_and_sentences(
    corpus: ParallelCorpus, passes: Sequence[WorkItem]
) -> tuple[int, int, int]:
    """Count the source tokens, target tokens and sentences of all passes but the dummies."""
    batches = [work.pairs for work in passes if work.weight]
    sources, targets = (
        sum(int(side.lengths[pairs].sum()) for pairs in batches)
        for side in (corpus.source, corpus.target)
    )
    return sources, targets, sum(map(len, batches))


def _count_tokens(corpus: ParallelCorpus, work: WorkItem) -> int:
    return sum(count_tokens_and_sentences(corpus, [work])[:2])


def _assign_by_speed(
    corpus: ParallelCorpus, passes: list[WorkItem], speeds: Sequence[float]
) -> list[list[WorkItem]]:
    """Give each pass, largest first, to the rank that would finish it soonest."""
    by_rank: list[list[WorkItem]] = [[] for _ in speeds]
    loads = [0] * len(speeds)
    sized = [(_count_tokens(corpus, work), work) for work in passes]
    for tokens, work in sorted(sized, key=lambda item: -item[0]):
        finish_times = [(load + tokens) / speed for load, speed in zip(loads, speeds, strict=True)]
        rank = finish_times.index(min(finish_times))
        by_rank[rank].append(work)
        loads[rank] += tokens
    return by_rank
