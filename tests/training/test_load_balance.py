import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mtdist.cluster.worker.group import Group
from mtdist.data.batching import BatchLimits, EpochPlan, count_padded_tokens
from mtdist.training.load_balance import MicroBatchAssigner
from tests.data.test_batching import corpus_of


def rank_of(rank, world_size):
    group = Group()
    group.rank, group.world_size = rank, world_size
    return group


@given(
    lengths=st.lists(st.tuples(st.integers(2, 30), st.integers(2, 30)), min_size=1, max_size=120),
    max_tokens=st.integers(30, 300),
    budget=st.none() | st.integers(30, 300),
    per_update=st.integers(1, 7),
    world_size=st.integers(1, 5),
    needs_equal_passes=st.booleans(),
)
def test_any_world_size_computes_the_same_passes_and_each_pair_once(
    lengths, max_tokens, budget, per_update, world_size, needs_equal_passes
):
    corpus, limits, seen = corpus_of(lengths), BatchLimits(max_tokens, multiple=4), []
    micro_batches = EpochPlan("", 1, limits, 30, 30).make_micro_batches(corpus, epoch=1)
    for first in range(0, len(micro_batches), per_update):
        update = micro_batches[first : first + per_update]
        alone, *by_rank = (
            MicroBatchAssigner(group, limits.with_token_limit(budget), needs_equal_passes).assign(
                corpus, update
            )
            for group in [Group(), *(rank_of(rank, world_size) for rank in range(world_size))]
        )
        passes = [work for assigned in by_rank for work in assigned if work.weight]
        assert sorted((w.position, w.pairs.tolist()) for w in passes) == [
            (w.position, w.pairs.tolist()) for w in alone
        ]
        assert all(
            count_padded_tokens(corpus, w.pairs) <= min(max_tokens, budget or np.inf)
            for w in passes
        )
        assert np.ptp([len(assigned) for assigned in by_rank]) <= (0 if needs_equal_passes else 1)
        assert budget or len(passes) == len(update)
        seen += [pair for work in passes for pair in work.pairs]
    assert sorted(seen) == list(range(len(lengths)))


def test_equal_ranks_get_about_equally_many_tokens():
    corpus = corpus_of([(9, 9), (2, 2), (8, 8), (3, 3)])
    assigners = (MicroBatchAssigner(rank_of(rank, 2), BatchLimits(None), False) for rank in (0, 1))
    by_rank = [each.assign(corpus, np.split(np.arange(4), 4)) for each in assigners]
    assert [[work.position[0] for work in own] for own in by_rank] == [[0, 1], [2, 3]]


@given(speeds=st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_balancing_assigns_every_pass_once_and_by_speed(speeds):
    corpus, count = corpus_of([(9, 9)] * 200), 3 * sum(speeds)
    update = np.split(np.arange(2 * count), count)
    by_rank = [
        MicroBatchAssigner(rank_of(rank, len(speeds)), BatchLimits(None), False).assign(
            corpus, update, speeds
        )
        for rank in range(len(speeds))
    ]
    assert sorted(work.position[0] for assigned in by_rank for work in assigned) == list(
        range(count)
    )
    assert [len(assigned) for assigned in by_rank] == [3 * speed for speed in speeds]
