"""This module schedules the learning rate and R-Drop. Only trapezoid is not fairseq's schedule."""

import math

from mtdist.checkpoint.file import Score
from mtdist.config.sections.optimization import OptimizationConfig, ScheduleConfig
from mtdist.config.value_types import pick_for_epoch
from mtdist.training.train_state import TrainState

# A step this much smaller than the largest is lost in the rounding of fp32 weights.
_NEGLIGIBLE_FRACTION = 1e-9


def compute_learning_rate(config: OptimizationConfig, train_state: TrainState) -> float:
    """Return the rate for the next update."""
    rate = compute_scheduled_rate(config, train_state)
    return rate if config.schedule.is_named else rate * compute_default_warmup_factor(train_state)


def compute_rdrop_alpha(config: OptimizationConfig, train_state: TrainState) -> float:
    """Return R-Drop's weight in the next update."""
    start = config.rdrop_start if config.max_epoch or config.max_update else 0
    return config.rdrop_alpha if _compute_progress(config, train_state) >= start else 0


def compute_default_warmup_factor(train_state: TrainState) -> float:
    """Return the fraction of the full rate that the default warm-up has reached."""
    warmup = train_state.default_warmup
    factor = (train_state.num_updates + 1) / (warmup.updates or 1)
    if warmup.seconds:
        # The clock takes over only when the updates would not finish the warm-up in time. So the
        # rates of any other run do not depend on its speed.
        factor = max(factor, 2 * (train_state.seconds - warmup.began_at) / warmup.seconds - 1)
    return min(1, factor)


def has_decayed_to_zero(config: OptimizationConfig, train_state: TrainState, epoch: int) -> bool:
    """Return whether the rate is negligible from the next update on, which is in `epoch`."""
    schedule, after_warmup = config.schedule, train_state.num_updates - config.schedule.warmup
    highest = schedule.lr[0]  # the highest of all rates to come
    match schedule.scheduler:
        case "polynomial_decay" if after_warmup >= config.decay_updates:
            highest = schedule.end_learning_rate
        case "fixed":
            is_annealed = epoch >= (schedule.force_anneal or math.inf) and schedule.lr_shrink < 1
            coming = schedule.lr[min(epoch, len(schedule.lr)) - 1 :]
            highest = _compute_fixed_rate(schedule, epoch) if is_annealed else max(coming)
        case "reduce_lr_on_plateau" if after_warmup >= 0:
            highest *= schedule.lr_shrink**train_state.plateau_scheduler.num_reductions
        case "cosine" if after_warmup >= 0:
            period, _ = _locate_in_periods(after_warmup, config.decay_updates, schedule.t_mult)
            highest *= min(1, schedule.lr_shrink) ** period
    return highest <= _NEGLIGIBLE_FRACTION * max(schedule.lr)


def compute_scheduled_rate(config: OptimizationConfig, train_state: TrainState) -> float:
    """Return the rate that the flags give for the next update, without the default warm-up."""
    schedule, num_updates = config.schedule, train_state.num_updates
    scheduler, warmup, peak = schedule.scheduler, schedule.warmup, schedule.lr[0]
    if scheduler == "fixed":
        warmup_factor = min(1, (num_updates + 1) / (warmup or 1))
        return _compute_fixed_rate(schedule, train_state.epoch) * warmup_factor
    if scheduler == "trapezoid":
        peak *= min(1, (1 - _compute_progress(config, train_state)) / schedule.lr_decay_share)
    floor = (schedule.min_lr or 0) if scheduler == "cosine" else 0
    if num_updates < warmup:
        has_own_start = schedule.warmup_init_lr >= 0 and scheduler != "polynomial_decay"
        start = schedule.warmup_init_lr if has_own_start else floor
        return start + (peak - start) * num_updates / warmup
    match scheduler:
        case "trapezoid":
            return peak
        case "inverse_sqrt":
            return peak * math.sqrt(warmup / num_updates)
        case "reduce_lr_on_plateau":
            return peak * schedule.lr_shrink**train_state.plateau_scheduler.num_reductions
        case "polynomial_decay":
            remaining = max(0, 1 - (num_updates - warmup) / config.decay_updates)
            end = schedule.end_learning_rate
            return end + (peak - end) * math.pow(remaining, schedule.power)
        case "cosine":
            period, fraction = _locate_in_periods(
                num_updates - warmup, config.decay_updates, schedule.t_mult
            )
            height = (1 + math.cos(math.pi * fraction)) / 2
            return (floor + (peak - floor) * height) * schedule.lr_shrink**period


def step_plateau_scheduler(schedule: ScheduleConfig, train_state: TrainState, score: Score) -> None:
    """Give reduce_lr_on_plateau the validation score with which an epoch ended."""
    if (
        schedule.lr_scheduler != "reduce_lr_on_plateau"
        or train_state.num_updates <= schedule.warmup
    ):
        return
    plateau, best = train_state.plateau_scheduler, train_state.plateau_scheduler.best
    if not (best and best.is_comparable(score)) or (
        score.signed_value > best.signed_value + abs(best.signed_value) * schedule.lr_threshold
    ):
        plateau.best, plateau.num_bad_epochs = score, 0
    elif plateau.num_bad_epochs < schedule.lr_patience:
        plateau.num_bad_epochs += 1
    else:
        plateau.num_reductions += 1
        plateau.num_bad_epochs = 0


def _compute_progress(config: OptimizationConfig, train_state: TrainState) -> float:
    done = train_state.compute_fraction_done(config)
    if config.schedule.lr_decay_by_time and config.stop_time_hours:
        return max(done, min(1, train_state.seconds / 3600 / config.stop_time_hours))
    return done


def _compute_fixed_rate(schedule: ScheduleConfig, epoch: int) -> float:
    if schedule.force_anneal is None or epoch < schedule.force_anneal:
        return pick_for_epoch(schedule.lr, epoch)
    return schedule.lr[-1] * schedule.lr_shrink ** (epoch + 1 - schedule.force_anneal)


def _locate_in_periods(updates: int, first_length: float, growth: float) -> tuple[int, float]:
    """Return the number of completed cosine periods, and the fraction done of the current one."""
    if growth == 1:
        return int(updates // first_length), updates % first_length / first_length
    period, start, length = 0, 0.0, first_length
    while start + length <= updates:
        period, start, length = period + 1, start + length, length * growth
    return period, (updates - start) / length
