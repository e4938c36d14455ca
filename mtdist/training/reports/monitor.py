"""This module computes a worker's `Status`, which its heartbeats carry to the live display."""

import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from typing import NamedTuple

import numpy as np

from mtdist.cluster.worker.backend import Connection
from mtdist.cluster.worker.supervisor_link import SupervisorLink
from mtdist.config.options import Values
from mtdist.config.sections.optimization import OptimizationConfig
from mtdist.training.parallel.timing import RankTiming, RankTimings
from mtdist.training.reports.status import RankTime, Status
from mtdist.training.train_state import StepStats, TrainState

_RECENT_UPDATES = 100
_LOSS_UPDATES = 20
_RANKS_SHOWN = 8
_SETS_SHOWN = 12


class _Update(NamedTuple):
    stats: StepStats
    timings: list[RankTiming]


class _Position(NamedTuple):
    """A `_Position` says how far a run has come, in three units."""

    seconds: float
    updates: float
    epochs: float


class Monitor:
    """This class summarises the latest updates. All ranks must construct it at the same point."""

    def __init__(
        self,
        config: OptimizationConfig,
        state: TrainState,
        timings: RankTimings,
        connection: Connection,
        device: str,
        supervisor: SupervisorLink,
    ) -> None:
        self._config, self._state, self._timings = config, state, timings
        self._supervisor, self._device = supervisor, device
        self._connection = connection.description
        self._hosts: list[str] = connection.group.all_gather_list(socket.gethostname())
        self._recent: deque[_Update] = deque(maxlen=_RECENT_UPDATES)
        self._start: _Position | None = None
        """The position after the first update of this attempt."""
        self._activity = "training"
        supervisor.get_status = self._describe_status

    @property
    def recent_updates(self) -> list[StepStats]:
        return [update.stats for update in self._recent]

    def record_update(self, stats: StepStats) -> None:
        self._recent.append(_Update(stats, self._timings.latest))
        self._start = self._start or self._measure_position()

    def note_link_time(self, seconds: float) -> None:
        """Add to the latest update the time of an exchange that followed it."""
        if self._recent:
            stats, timings = self._recent.pop()
            timings = [t._replace(sync_seconds=t.sync_seconds + seconds) for t in timings]
            self._recent.append(_Update(stats + StepStats(seconds=seconds), timings))

    @contextmanager
    def show_activity(self, activity: str) -> Iterator[None]:
        """Show `activity`, such as "validating", in the status while the block runs."""
        self._activity = activity
        self._supervisor.heartbeat(at_once=True)
        yield
        self._activity = "training"

    def _describe_status(self) -> Values:
        state = self._state
        status = Status(
            self._activity, self._device, self._connection, state.epoch, state.num_updates
        )
        self._estimate_time_left(status)
        if state.best:
            metric = state.best.score.metric
            status.best[metric] = state.best.score.value
            by_name = islice(state.latest_scores.items(), _SETS_SHOWN)
            status.latest = {name: scores[metric] for name, scores in by_name if metric in scores}
        if state.best_bleu is not None:
            status.best["bleu"] = state.best_bleu
        if self._recent:
            stats = sum(self.recent_updates, StepStats())
            latest = (update.stats for update in islice(reversed(self._recent), _LOSS_UPDATES))
            status.loss = sum(latest, StepStats()).compute_losses(self._config.sentence_avg)["loss"]
            status.tokens_per_second = stats.tokens / stats.seconds
            status.ranks = self._split_rank_times(stats.seconds)
        return asdict(status)

    def _measure_position(self) -> _Position:
        state = self._state
        return _Position(state.seconds, state.num_updates, state.epoch - 1 + state.epoch_fraction)

    def _estimate_time_left(self, status: Status) -> None:
        """Estimate the time left from this attempt's speed, validation and saving included."""
        config, now = self._config, self._measure_position()
        limits = _Position(config.stop_time_hours * 3600, config.max_update, config.max_epoch)
        gains = _Position(*np.subtract(now, self._start or now).tolist())
        status.is_open_ended = not any(limits)
        if status.is_open_ended:
            limits = limits._replace(epochs=self._state.epoch)
        # The limit that is reached first need not be the one that is nearest now.
        units = [unit for unit in zip(limits, now, gains, strict=True) if unit[0]]
        share = min(1, max(done / limit for limit, done, _ in units))
        status.share_done = self._state.epoch_fraction if status.is_open_ended else share
        status.seconds_left = min(
            (max(0, limit - done) * gains.seconds / gain for limit, done, gain in units if gain),
            default=None,
        )

    def _split_rank_times(self, seconds: float) -> list[RankTime]:
        """Split `seconds`, the recent updates' time, into its parts for the slowest ranks."""
        timings = np.array([update.timings for update in self._recent])
        _, computing, after = timings.transpose(2, 0, 1)  # each is (updates, ranks)
        # The last rank to finish waits for nothing but the link.
        link = min(1, after.min(axis=1).sum() / seconds)
        waiting = (computing.max(axis=1, keepdims=True) - computing).sum(axis=0) / seconds
        waiting = waiting.clip(max=1 - link).tolist()
        slowest = sorted(range(len(waiting)), key=waiting.__getitem__)[:_RANKS_SHOWN]
        return [
            RankTime(rank, self._hosts[rank], 1 - link - waiting[rank], link, waiting[rank])
            for rank in sorted(slowest)
        ]
