"""This module finds sides that are shifted or unrelated, by the lengths of their lines.

A long sentence has a long translation, so the lengths of aligned sides correlate, at about 0.9.
A fixed number of windows is examined, so the work does not grow with the corpus.
"""

import math
from collections import Counter
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Lengths = NDArray[np.uint16]
Floats = NDArray[np.float32]

MAX_OFFSET = 1000
WINDOW_ROWS, MIN_WINDOW_ROWS = 60, 20
MIN_SHIFTED_WINDOWS, MIN_SHIFTED_SHARE = 3, 0.25
"""A shift must show in this many windows in a row, or in this share of all windows."""
MIN_UNRELATED_SHARE, MIN_UNRELATED_ROWS = 0.4, 50

_WINDOWS = 64
_SMALL_OFFSET = 5
_ALIGNED_CORRELATION, _UNRELATED_CORRELATION = 0.45, 0.3
_MIN_Z_SCORE = 3.3
# Lengths say little about single words, or about lines that are all about equally long.
_MIN_MEDIAN_LENGTH, _MIN_SPREAD = 15, 0.18


class Shift(NamedTuple):
    """From about pair `start` on, source n belongs to target n + `offset`."""

    start: int
    offset: int
    examples: list[int]
    """The indices of sources that show the shift clearly."""


class LengthCheck:
    """A length check compares the lengths of two sides, [pairs], in windows."""

    def __init__(self, source: Lengths, target: Lengths) -> None:
        self._source, self._target = source, target
        margin = min(_SMALL_OFFSET, len(source) // 10)  # so that the outer windows can shift too
        first, end = margin, len(source) - margin
        self._size = size = min(WINDOW_ROWS, (end - first) // 2 * 2)
        starts = []
        if size >= MIN_WINDOW_ROWS:
            # The last windows adjoin, since a lost line shifts all others up to the end.
            count = min(_WINDOWS, (end - first) // size)
            last = min(count, MIN_SHIFTED_WINDOWS)
            spread = np.linspace(first, end - last * size, count - last, endpoint=False, dtype=int)
            starts = [*spread.tolist(), *range(end - last * size, end, size)]
        self._is_doubtful = {
            start: _correlate(*self._take(start, start + size)) < _ALIGNED_CORRELATION
            for start in starts
        }

    def find_shift(self) -> Shift | None:
        """Return the first shift that lasts. A few shifted documents in a crawl are none."""
        offsets = {s: self._find_offset(s) if bad else 0 for s, bad in self._is_doubtful.items()}
        is_common = sum(map(bool, offsets.values())) >= MIN_SHIFTED_SHARE * len(offsets)
        for is_shifted, group in groupby(offsets, lambda start: offsets[start] != 0):
            starts = list(group)
            offset, agreeing = offsets[starts[0]], max(Counter(map(offsets.get, starts)).values())
            # Of so many distant offsets, one may fit a single window by chance.
            is_credible = agreeing > 1 or abs(offset) <= _SMALL_OFFSET
            if is_shifted and (agreeing >= MIN_SHIFTED_WINDOWS or (is_common and is_credible)):
                return self._locate(starts[0], offset)
        return None

    def find_unrelated(self) -> list[int]:
        """Return the indices of telling pairs if much of the corpus is unrelated, or else none."""
        starts = np.array([start for start, bad in self._is_doubtful.items() if bad], int)
        pairs = np.add.outer(starts, np.arange(self._size)).ravel()
        pairs = pairs[(self._source[pairs] > 0) & (self._target[pairs] > 0)]
        share = len(starts) / max(1, len(self._is_doubtful))
        if share < MIN_UNRELATED_SHARE or len(pairs) < MIN_UNRELATED_ROWS:
            return []
        # The windows are pooled, since within one window a sorted corpus looks unrelated too.
        lengths = self._source[pairs], self._target[pairs]
        source, target = map(_to_log, lengths)
        standard_error = 1 / math.sqrt(len(pairs))
        if (
            min(np.median(side) for side in lengths) < _MIN_MEDIAN_LENGTH
            or min(source.std(), target.std()) < _MIN_SPREAD
            or _correlate(source, target) + standard_error >= _UNRELATED_CORRELATION
        ):
            return []
        mismatch = _measure_mismatch(source, target)
        return [int(pair) for pair in pairs[mismatch >= np.quantile(mismatch, 0.75)]]

    def _take(self, start: int, end: int, offset: int = 0) -> tuple[Floats, Floats]:
        target = self._target[start + offset : end + offset]
        return _to_log(self._source[start:end]), _to_log(target)

    def _find_offset(self, start: int) -> int:
        """Return the offset at which a window's lengths correlate, or 0 if there is none."""
        size, first = self._size, max(0, start - MAX_OFFSET)
        source = _to_log(self._source[start : start + size])
        targets = sliding_window_view(
            _to_log(self._target[first : start + size + MAX_OFFSET]), size
        )
        offsets = np.arange(len(targets)) + first - start
        # Both halves must agree, which one outlier cannot bring about. So must the differences
        # between neighbours, which the trend of a sorted corpus cannot bring about.
        scores = np.min(
            [
                _correlate(np.diff(source[half], order), np.diff(targets[:, half], order))
                for half in (slice(size // 2), slice(size // 2, None))
                for order in (0, 1)
            ],
            axis=0,
        )
        found = offsets[scores > math.tanh(_MIN_Z_SCORE / math.sqrt(size // 2 - 3))]
        return int(min(found, key=abs, default=0))

    def _locate(self, window: int, offset: int) -> Shift:
        """Find the pair from which `offset` fits better than none, up to the end of a window."""
        first, end = max(0, -offset), window + self._size
        gains = _measure_mismatch(*self._take(first, end))
        gains -= _measure_mismatch(*self._take(first, end, offset))
        start = first + int(np.argmin(np.cumsum(gains, dtype=float) - gains))
        clearest = window + np.argsort(gains[-self._size :])[::-1]
        with_text = [n for n in clearest.tolist() if self._source[n] and self._target[n + offset]]
        return Shift(start, offset, with_text)


def _to_log(lengths: Lengths) -> Floats:
    # The constant keeps the shortest lines from dominating.
    return np.asarray(np.log(lengths + np.float32(5)))


def _correlate(first: Floats, second: Floats) -> Floats:
    """Return Pearson's correlation along the last axis. That with a constant is 0."""
    first, second = (side - side.mean(-1, keepdims=True) for side in (first, second))
    scale = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    result: Floats = (first * second).sum(-1) / (scale + 1e-3)
    return result


def _measure_mismatch(source: Floats, target: Floats) -> Floats:
    ratios = target - source
    result: Floats = np.abs(ratios - np.median(ratios))
    return result
