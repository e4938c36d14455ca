"""The learning rate, as a function of where the run stands."""

import math
from collections.abc import Sequence
from typing import TypeVar

from mtdist.config.train import OptimizationConfig

T = TypeVar("T")

_INVERSE_SQRT_WARMUP = 4000


def learning_rate(config: OptimizationConfig, updates_done: int, epoch: int) -> float:
    peak = for_epoch(config.lr, epoch)
    if config.lr_scheduler == "fixed":
        return peak * min(1, (updates_done + 1) / (config.warmup_updates or 1))
    warmup = config.warmup_updates or _INVERSE_SQRT_WARMUP
    if updates_done < warmup:
        return config.warmup_init_lr + (peak - config.warmup_init_lr) * updates_done / warmup
    return peak * math.sqrt(warmup / updates_done)


def for_epoch(values: Sequence[T], epoch: int) -> T:
    """A per-epoch list's value; its last one holds for all later epochs."""
    return values[min(epoch, len(values)) - 1]
