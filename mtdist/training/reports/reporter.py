"""This module writes statistics as log lines in fairseq's format, and to `metrics.jsonl`."""

import json
import logging
import math
import time
from collections.abc import Mapping

from mtdist.config.commands.train import TrainConfig
from mtdist.training.optim.schedule import compute_learning_rate
from mtdist.training.reports.dashboards import Dashboards
from mtdist.training.result import ALL_LINES, Scores
from mtdist.training.saving.run_files import RunFiles
from mtdist.training.train_state import Stats, StepStats, TrainState

logger = logging.getLogger(__name__)

_DECIMALS = {
    **dict.fromkeys(("train_wall", "wall"), 0),
    **dict.fromkeys(("wps", "wpb", "bsz", "clip"), 1),
    **dict.fromkeys(("ppl", "ups", "bleu", "chrf", "wer", "cer"), 2),
    **dict.fromkeys(("loss", "nll_loss", "gnorm"), 3),
}


class Reporter:
    """This class sends each statistic to the log, to `metrics.jsonl` and to the dashboards."""

    def __init__(
        self,
        config: TrainConfig,
        state: TrainState,
        files: RunFiles | None,
        dashboards: Dashboards,
    ) -> None:
        """`files` is None on a rank that does not write to the save folder."""
        self._config, self._state = config, state
        self._files, self._dashboards = files, dashboards
        self._started = time.perf_counter()
        self._recent = StepStats()
        self._has_warned_of_drift = False

    @property
    def wall_seconds(self) -> float:
        return time.perf_counter() - self._started

    def report_update(self, totals: StepStats, position: int, updates_in_epoch: int) -> None:
        """Count the update that is number `position` in its epoch, and log at --log-interval."""
        self._recent += totals
        if self._state.num_updates % self._config.log.log_interval:
            return
        stats, self._recent = self._compute_training_stats(self._recent), StepStats()
        epoch, shown = self._state.epoch, _format_stats(stats)
        if self._config.log.log_format == "json":
            fraction = round(epoch - 1 + position / updates_in_epoch, 3)
            line = json.dumps({"epoch": epoch, "update": fraction, **shown})
        else:
            listed = ", ".join(f"{name}={value}" for name, value in shown.items())
            line = f"epoch {epoch:03d}:  {position:5d} / {updates_in_epoch} {listed}"
        logging.getLogger("train_inner").info(line)
        self._publish("train_inner", "train_inner", stats)

    def note_time(self, seconds: float) -> None:
        """Add time spent between updates to the updates' time, so that `wps` and `ups` count it."""
        self._recent.seconds += seconds
        self._state.epoch_totals.seconds += seconds

    def report_epoch(self) -> None:
        epoch, totals = self._state.epoch, self._state.epoch_totals
        logger.info("end of epoch %d (average epoch stats below)", epoch)
        if totals.batches:
            stats = self._compute_training_stats(totals)
            log_summary("train", {"epoch": epoch}, stats, self._config.log.log_format)
            self._publish("train", "train", stats)

    def report_validation(self, by_name: Scores) -> None:
        for name, stats in by_name.items():
            log_summary(name, {"epoch": self._state.epoch}, stats, self._config.log.log_format)
            self._publish("valid", name, stats, split=name)

    def report_drift(self, ranks: list[int]) -> None:
        """Record that the weights of `ranks` differed from rank 0's, and warn the first time."""
        self.record("drift", {"num_updates": self._state.num_updates, "ranks": ranks})
        if not self._has_warned_of_drift:
            self._has_warned_of_drift = True
            logger.warning(
                f"rank {', '.join(map(str, ranks))} had drifted from rank 0, and was given rank "
                "0's weights and optimizer state. This is normal between different kinds of "
                "device; between identical ones, suspect the hardware. Later repairs are recorded "
                "only in metrics.jsonl."
            )

    def record(self, event: str, fields: Mapping[str, object]) -> None:
        """Append an event to `metrics.jsonl`, if this rank writes that file."""
        if not self._files:
            return
        # JSON has no NaN or infinity.
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in fields.items()
        }
        self._files.append_record(json.dumps({"event": event, "time": time.time(), **finite}))

    def _publish(self, event: str, tag: str, stats: Stats, **fields: str) -> None:
        self.record(event, {**fields, "epoch": self._state.epoch, **stats})
        self._dashboards.write(tag, self._state.num_updates, stats)

    def _compute_training_stats(self, totals: StepStats) -> Stats:
        state, optimization = self._state, self._config.optimization
        stats = {
            **totals.compute_losses(optimization.sentence_avg),
            "wps": totals.tokens / totals.seconds,
            "ups": totals.batches / totals.seconds,
            **totals.compute_batch_sizes(),
            "num_updates": state.num_updates,
            "lr": compute_learning_rate(optimization, state),
            "gnorm": totals.gradient_norm / totals.batches,
        }
        if optimization.clip_norm:
            stats["clip"] = 100 * totals.clipped / totals.batches
        if state.loss_scale:
            stats["loss_scale"] = state.loss_scale
        return stats | {"train_wall": totals.seconds, "wall": self.wall_seconds}


def log_summary(tag: str, counters: Mapping[str, int], stats: Stats, log_format: str) -> None:
    """Log the line that ends an epoch (`tag` is "train") or the validation of the split `tag`."""
    # mtdist's own fields go last, so that fairseq's keep their places.
    order = sorted(
        stats, key=lambda name: name.startswith(("chrf", "wer", "cer", "lines", ALL_LINES))
    )
    shown = _format_stats({name: stats[name] for name in order})
    if log_format == "json":
        line = json.dumps({**counters, **{f"{tag}_{name}": value for name, value in shown.items()}})
    else:
        headings = [f"{name} {number:03d}" for name, number in counters.items()]
        headings += [] if "gnorm" in stats else [f"valid on '{tag}' subset"]
        line = " | ".join([*headings, *(f"{name} {value}" for name, value in shown.items())])
    logging.getLogger(tag).info(line)


def _format_stats(stats: Stats) -> dict[str, str]:
    shown = {}
    for name, value in stats.items():
        decimals = _DECIMALS.get(name.removeprefix("best_").removeprefix(ALL_LINES))
        rounded = value if decimals is None else round(value, decimals)
        shown[name] = str(value) if isinstance(value, int) else f"{rounded:g}"
    return shown
