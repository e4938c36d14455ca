"""This module sums up what the two sides of a corpus look like, so that they can be compared."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import regex

from mtdist.data.readers.corpus import Row

Trigrams = dict[str, float]
"""The most frequent character trigrams of a text, as a vector of length 1."""

SAMPLE_PAIRS = 500
_CHARACTERS_PER_LINE = 200
_TRIGRAMS = 300
_NON_LETTERS = regex.compile(r"[^\p{L}\p{M}]+")


class Profile(NamedTuple):
    """A profile describes the language of each side. It is small, and can be stored as JSON."""

    source: Trigrams
    target: Trigrams


def build_profile(rows: Sequence[Row]) -> Profile:
    """Return the profile of these pairs, or of a sample if they are many."""
    rows = rows[:: 1 + len(rows) // (SAMPLE_PAIRS + 1)]
    return Profile(_count_trigrams(r[1] for r in rows), _count_trigrams(r[2] for r in rows))


def measure_similarity(first: Trigrams, second: Trigrams) -> float:
    """Return the Bhattacharyya coefficient of two texts, from 0 to 1."""
    return sum(weight * second.get(trigram, 0) for trigram, weight in first.items())


def _count_trigrams(lines: Iterable[str]) -> Trigrams:
    text = _NON_LETTERS.sub(" ", " ".join(line[:_CHARACTERS_PER_LINE] for line in lines).lower())
    counts = Counter(text[start : start + 3] for start in range(len(text) - 2))
    frequent = dict(counts.most_common(_TRIGRAMS))
    total = sum(frequent.values())
    return {trigram: math.sqrt(count / total) for trigram, count in frequent.items()}
