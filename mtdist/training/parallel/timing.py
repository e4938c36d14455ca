"""This module tracks how fast each rank computes. All ranks hold the same figures."""

import logging
import time
from itertools import pairwise
from typing import Any, NamedTuple

import torch

logger = logging.getLogger(__name__)

_DECAY = 0.8
"""The decay of the moving averages. Timings are noisy, but a node's load changes."""
_IDLE_SPEEDUP = 1.02
_UPDATES_BEFORE_WARNING = 20
_SLOW_RATIO = 0.7


class RankTiming(NamedTuple):
    """This tuple says how much one rank computed in an update, and how long that took."""

    tokens: int
    """The source and target tokens that the rank computed."""
    seconds: float
    """The time spent in forward and backward passes."""
    sync_seconds: float = 0.0
    """The time from the end of the passes until the gradients were summed over the ranks."""


class RankTimings:
    """This class keeps a moving average of every rank's speed."""

    def __init__(self, world_size: int, *, may_suggest_balance: bool) -> None:
        self._tokens, self._seconds = [0.0] * world_size, [0.0] * world_size
        self._may_suggest, self._unbalanced_updates = may_suggest_balance, 0
        self.latest: list[RankTiming] = []

    @property
    def speeds(self) -> list[float]:
        """Each rank's tokens per second. A rank that has yet to compute counts as the fastest."""
        known = [t / s if s else 0 for t, s in zip(self._tokens, self._seconds, strict=True)]
        return [speed or max(known) or 1 for speed in known]

    def record(self, timings: list[RankTiming]) -> None:
        """Record an update's timings, and suggest --balance once if a rank stays slow."""
        self.latest = timings
        for rank, (tokens, seconds, _) in enumerate(timings):
            if tokens:
                self._tokens[rank] = self._tokens[rank] * _DECAY + tokens
                self._seconds[rank] = self._seconds[rank] * _DECAY + seconds
            else:  # so that a rank that gets no work is tried again sooner or later
                self._tokens[rank] *= _IDLE_SPEEDUP
        speeds = self.speeds
        ratio = min(speeds) / max(speeds)
        self._unbalanced_updates = self._unbalanced_updates + 1 if ratio < _SLOW_RATIO else 0
        if self._may_suggest and self._unbalanced_updates >= _UPDATES_BEFORE_WARNING:
            self._may_suggest = False
            logger.warning(
                f"The others keep waiting for rank {speeds.index(min(speeds))}, which has "
                f"{ratio:.0%} of the fastest one's speed. --balance would give it less to do, "
                "given an --update-freq of 3 or more."
            )


class Stopwatch:
    """This stopwatch times the updates of one rank without waiting for the device."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._marks: list[Any] = []
        self._previous: tuple[int, list[Any]] | None = None

    def start(self) -> None:
        """Mark the start of an update's passes."""
        self._marks = []
        self.mark()

    def mark(self) -> None:
        """Note the point that the device's work has reached, such as the end of the passes."""
        if self._is_cuda:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def stop(self, tokens: int) -> RankTiming:
        """Mark the end of the sum over the ranks, and return the latest timing that is known.

        A GPU is still computing this update, so it gives the timing of the one before. The caller
        must have waited for the device since then.
        """
        self.mark()
        if not self._is_cuda:
            return RankTiming(tokens, *(b - a for a, b in pairwise(self._marks)))
        previous, self._previous = self._previous, (tokens, self._marks)
        if previous is None:
            return RankTiming(0, 0.0)
        earlier_tokens, events = previous
        return RankTiming(earlier_tokens, *(a.elapsed_time(b) / 1000 for a, b in pairwise(events)))
