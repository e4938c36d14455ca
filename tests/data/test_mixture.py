"""An epoch draws from each corpus by its weight, as a pure function of the seed and the epoch."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtdist import ConfigError
from mtdist.data.corpus import CorpusPart
from mtdist.data.mixture import compute_repeats, draw_epoch
from mtdist.text.tokenizer import LanguagePair


def make_parts(*sizes_and_repeats):
    pair = LanguagePair("en", "de")
    return [CorpusPart("train", pair, size, "", repeats) for size, repeats in sizes_and_repeats]


def test_the_temperature_gives_fairseqs_shares_and_weights_multiply_them():
    sizes = np.array([10_000, 100, 2500])
    drawn = sizes * compute_repeats(sizes, [1, 1, 1], 2)
    np.testing.assert_allclose(drawn / drawn.sum(), sizes**0.5 / (sizes**0.5).sum())
    assert compute_repeats([10_000, 100], [0.5, 3], 1) == [0.5, 3]
    assert compute_repeats([10_000, 100], [1, 3], 2) == [1, 30]


@pytest.mark.parametrize(("size", "weight"), [(10**8, 1000), (10, 1e-9)])
def test_an_absurd_epoch_is_refused(size, weight):
    with pytest.raises(ConfigError, match="an epoch has"):
        compute_repeats([size], [weight], 1)


@given(
    st.lists(st.tuples(st.integers(1, 30), st.floats(0.05, 4)), min_size=1, max_size=3),
    st.integers(1, 7),
)
def test_no_pair_is_read_again_before_the_others_of_its_corpus(sizes_and_repeats, epochs):
    parts = make_parts(*sizes_and_repeats)
    usable = np.array([n for n in range(sum(p.size for p in parts)) if n % 5 != 1])
    drawn = [draw_epoch(parts, usable, 1, epoch).tolist() for epoch in range(1, epochs + 1)]
    counts, start = Counter(pair for epoch in drawn for pair in epoch), 0
    assert all(drawn)
    assert set(counts) <= set(usable.tolist())
    for part in parts:
        own = [counts[n] for n in usable.tolist() if start <= n < start + part.size]
        start += part.size
        if own and sum(p.size * p.repeats for p in parts) > 3:  # no epoch had to be filled up
            assert max(own) - min(own) <= 1
            assert abs(sum(own) - epochs * part.repeats * len(own)) <= 1


def test_an_epoch_depends_on_the_seed_and_on_nothing_that_was_drawn_before():
    parts, usable = make_parts((100, 0.3), (10, 2.5)), np.arange(110)
    fifth = draw_epoch(parts, usable, 1, 5).tolist()
    assert draw_epoch(parts, usable, 2, 5).tolist() != fifth
    assert draw_epoch(parts, usable, 1, 5).tolist() == fifth
