from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtdist.data.batching import BatchLimits, EpochPlan, batch_by_length, batch_pairs


def corpus_of(lengths):
    source, target = np.array(lengths, np.int32).reshape(-1, 2).T
    return SimpleNamespace(
        source=SimpleNamespace(lengths=source),
        target=SimpleNamespace(lengths=target),
        is_mixture=False,
    )


@given(
    lengths=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), max_size=200),
    limits=st.builds(
        BatchLimits,
        st.none() | st.integers(30, 400),
        st.none() | st.integers(1, 20),
        st.integers(1, 8),
    ),
    epoch=st.integers(1, 3),
)
def test_each_usable_pair_comes_once_and_within_the_limits(lengths, limits, epoch):
    plan = EpochPlan("", 1, limits, 30, 25)
    batches = plan.make_micro_batches(corpus_of(lengths), epoch)
    usable = [index for index, (s, t) in enumerate(lengths) if 1 < s <= 30 and 1 < t <= 25]
    assert sorted(index for batch in batches for index in batch) == usable
    for batch in batches:
        assert len(batch) * max(max(lengths[i]) for i in batch) <= (limits.max_tokens or np.inf)
        assert len(batch) <= (limits.max_sentences or np.inf)
    ragged = [b for b in batches if len(b) > limits.multiple and len(b) % limits.multiple]
    assert len(ragged) <= 1


@given(lengths=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1))
def test_fairseqs_order_also_batches_each_pair_once_and_within_the_limit(lengths):
    batches = batch_pairs(corpus_of(lengths), np.arange(len(lengths)), BatchLimits(90))
    assert [lengths[index] for batch in batches for index in batch] == sorted(lengths)
    assert all(len(batch) * max(max(lengths[i]) for i in batch) <= 90 for batch in batches)


def test_the_plan_depends_on_the_seed_and_the_epoch_alone():
    corpus = corpus_of(np.random.default_rng(0).integers(2, 6, (300, 2)))

    def members(seed, epoch):
        plan = EpochPlan("", seed, BatchLimits(40), 9, 9)
        return [frozenset(batch) for batch in plan.make_micro_batches(corpus, epoch)]

    assert members(1, 1) == members(1, 1)
    assert len({frozenset(members(*key)) for key in ((1, 1), (1, 2), (2, 1))}) == 3


def test_batches_are_about_equally_full():
    generator = np.random.default_rng(0)
    source = generator.integers(8, 24, 20_000)
    target = (source * generator.lognormal(0, 0.2, len(source))).round()
    corpus = corpus_of(np.stack([source, target], axis=1))
    plan = EpochPlan("", 1, BatchLimits(4096), 99, 99)
    batches = plan.make_micro_batches(corpus, epoch=1)
    tokens = np.array([source[batch].sum() + target[batch].sum() for batch in batches])
    # The share of their time that two ranks compute, if the larger batch sets the pace.
    assert tokens.mean() / np.maximum.outer(tokens, tokens).mean() > 0.96


def test_a_sentence_over_the_budget_is_a_batch_by_itself():
    batches = batch_by_length(np.array([50, 3, 4, 3]), BatchLimits(10))
    assert [batch.tolist() for batch in batches] == [[1, 3], [2], [0]]


@pytest.mark.parametrize(("flags", "tokens"), [((None, None), 99), ((None, 8), None), ((5, 8), 5)])
def test_the_default_token_limit_holds_only_without_any_other(flags, tokens):
    assert BatchLimits.from_flags(*flags, multiple=1, default_tokens=99).max_tokens == tokens
