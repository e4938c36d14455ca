"""This module logs how long a run will take, once its first updates have shown its speed."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from mtdist.config.commands.train import TrainConfig
from mtdist.training.optim.schedule import compute_rdrop_alpha
from mtdist.training.reports.status import format_duration
from mtdist.training.train_state import StepStats, TrainState

logger = logging.getLogger(__name__)

_SLOW_FIRST_UPDATES = 2  # they allocate memory and choose kernels
_ENOUGH_UPDATES, _ENOUGH_SECONDS = 50, 20
_FORWARD_SHARE = 1 / 3  # of the time that training takes for a token
_DECODER_SHARE = 0.55  # of the time that an update takes without R-Drop
_DAY = 24 * 3600


@dataclass(frozen=True)
class ExpectedTime:
    """This class makes one forecast for an attempt."""

    config: TrainConfig
    state: TrainState
    validation_tokens: int
    search_seconds: float
    """The estimated time that a validation spends on translating."""

    def log_if_known(self, updates: Sequence[StepStats], updates_in_epoch: int) -> bool:
        """Log the forecast if this attempt's `updates` are enough, and return whether they are."""
        updates_left = self._count_updates_left(updates_in_epoch)
        steady = sum(updates[_SLOW_FIRST_UPDATES:] or updates[-1:], StepStats())
        has_run_long = (
            len(updates) > _SLOW_FIRST_UPDATES + self.config.link.sync_every
            and steady.seconds >= _ENOUGH_SECONDS
        )
        if is_known := has_run_long or len(updates) >= min(_ENOUGH_UPDATES, updates_left):
            self._log(steady, updates_in_epoch, is_resumed=self.state.num_updates > len(updates))
        return is_known

    def _log(self, steady: StepStats, updates_in_epoch: int, *, is_resumed: bool) -> None:
        limits, spent = self.config.optimization, self.state.seconds
        forward_seconds = _FORWARD_SHARE * self.validation_tokens * steady.seconds / steady.tokens
        validation = self.search_seconds + forward_seconds
        update = steady.seconds / steady.batches * self._estimate_slowdown()
        update += validation * self._count_validations_per_update(updates_in_epoch)
        by_clock = max(0, (limits.stop_time_hours or math.inf) * 3600 - spent)
        left = min(self._count_updates_left(updates_in_epoch) * update, by_clock) + validation
        if math.isinf(left):
            logger.info("expected time: about %s for each epoch", _say(updates_in_epoch * update))
            return
        time = f"{_say(left)} more" if is_resumed else f"{_say(spent + left)} for the whole run"
        patience = ", or less if --patience ends it" * (limits.patience > 0)
        logger.info("expected time: about %s%s", time, patience)
        if left > _DAY and not limits.stop_time_hours:
            logger.warning(
                "to be done sooner, start again with a limit such as --stop-time-hours 12 and "
                "another --save-dir. The model and the schedule are then chosen to fit that time."
            )

    def _estimate_slowdown(self) -> float:
        """Compare the remaining updates' mean time with the present one. R-Drop may yet begin."""
        config = self.config.optimization
        if compute_rdrop_alpha(config, self.state) == config.rdrop_alpha:
            return 1
        share = (1 - config.rdrop_start) / (1 - self.state.compute_fraction_done(config))
        return 1 + share * (_DECODER_SHARE if config.rdrop_decoder_only else 1)

    def _count_updates_left(self, updates_in_epoch: int) -> float:
        limits, state = self.config.optimization, self.state
        epochs_left = (limits.max_epoch or math.inf) - (state.epoch - 1 + state.epoch_fraction)
        by_updates = (limits.max_update or math.inf) - state.num_updates
        return min(by_updates, epochs_left * updates_in_epoch)

    def _count_validations_per_update(self, updates_in_epoch: int) -> float:
        validation, saving = self.config.validation, self.config.checkpoints
        intervals = {
            validation.validate_interval * updates_in_epoch,
            validation.validate_interval_updates,
            saving.save_interval_updates,
        }
        return min(1, sum(1 / interval for interval in intervals if interval))


def _say(seconds: float) -> str:
    return f"{seconds / _DAY:,.1f} days" if seconds > 2 * _DAY else format_duration(seconds)
