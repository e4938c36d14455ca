"""What is due after an update: validating, saving under which names, stopping."""

from dataclasses import dataclass

from mtdist.config.train import OptimizationConfig, TrainConfig
from mtdist.training.progress import Progress


@dataclass(frozen=True)
class Agenda:
    ends_epoch: bool
    is_final: bool
    validate: bool
    save: bool
    names: tuple[str, ...]
    """The checkpoint's names besides the last and the best."""


def agenda_after_step(
    config: TrainConfig, progress: Progress, *, ends_epoch: bool, updated: bool
) -> Agenda:
    """`updated` is false after a skipped batch, which must not repeat the last update's agenda."""
    saving, validation = config.checkpoints, config.validation
    epoch, updates = progress.epoch, progress.num_updates

    def every(epochs: int = 0, steps: int = 0) -> bool:
        after_epoch = ends_epoch and epochs > 0 and epoch % epochs == 0
        return after_epoch or (updated and steps > 0 and updates % steps == 0)

    is_final = limit_reached(config.optimization, epoch + ends_epoch, updates) is not None
    by_epoch = every(epochs=saving.save_interval)
    by_updates = every(steps=saving.save_interval_updates)
    names = {
        f"checkpoint{epoch}": by_epoch and not saving.no_epoch_checkpoints,
        f"checkpoint_{epoch}_{updates}": by_updates,
    }
    is_due = every(validation.validate_interval, validation.validate_interval_updates)
    return Agenda(
        ends_epoch=ends_epoch,
        is_final=is_final,
        validate=is_due or by_updates or is_final,
        save=by_epoch or by_updates or is_final,
        names=tuple(name for name, applies in names.items() if applies),
    )


def limit_reached(limits: OptimizationConfig, epoch: int, updates: int) -> str | None:
    """The limit, if any, that forbids another update in `epoch`."""
    if 0 < limits.max_update <= updates:
        return f"num_updates: {updates} >= max_update: {limits.max_update}"
    if 0 < limits.max_epoch < epoch:
        return f"epoch: {epoch - 1} >= max_epoch: {limits.max_epoch}"
    return None
