"""Statistics, as fairseq's log lines and as records in `metrics.jsonl`."""

import json
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path

from mtdist.config.train import TrainConfig
from mtdist.training.progress import Progress, Totals
from mtdist.training.schedule import learning_rate
from mtdist.training.validation import ValidationResult

Stats = dict[str, float]

_DECIMALS = {
    **dict.fromkeys(("train_wall", "wall"), 0),
    **dict.fromkeys(("wps", "wpb", "bsz", "clip"), 1),
    **dict.fromkeys(("ppl", "ups", "bleu"), 2),
    **dict.fromkeys(("loss", "nll_loss", "gnorm"), 3),
}


def validation_stats(result: ValidationResult) -> Stats:
    stats = _losses(result.totals)
    if result.bleu is not None:
        stats["bleu"] = result.bleu
    return stats | {"wps": result.totals.tokens / result.totals.seconds} | _sizes(result.totals)


class Reporter:
    def __init__(self, config: TrainConfig, progress: Progress, records: Path | None) -> None:
        """`records` is None on a rank that does not write to the save folder."""
        self._config, self._progress, self._records = config, progress, records
        self._started = time.perf_counter()
        self._recent = Totals()

    @property
    def wall_seconds(self) -> float:
        return time.perf_counter() - self._started

    def update(self, totals: Totals, position: int, updates_in_epoch: int) -> None:
        self._recent += totals
        if self._progress.num_updates % self._config.log.log_interval:
            return
        stats, self._recent = self._training_stats(self._recent), Totals()
        epoch, shown = self._progress.epoch, _formatted(stats)
        if self._config.log.log_format == "json":
            fraction = round(epoch - 1 + position / updates_in_epoch, 3)
            line = json.dumps({"epoch": epoch, "update": fraction, **shown})
        else:
            listed = ", ".join(f"{name}={value}" for name, value in shown.items())
            line = f"epoch {epoch:03d}:  {position:5d} / {updates_in_epoch} {listed}"
        logging.getLogger("train_inner").info(line)
        self.record("train_inner", {"epoch": epoch, **stats})

    def epoch(self) -> None:
        if self._progress.epoch_totals.batches:
            stats = self._training_stats(self._progress.epoch_totals)
            self._summary("train", [], stats)
            self.record("train", {"epoch": self._progress.epoch, **stats})

    def validation(self, split: str, stats: Stats) -> None:
        self._summary(split, [f"valid on '{split}' subset"], stats)
        self.record("valid", {"split": split, "epoch": self._progress.epoch, **stats})

    def record(self, event: str, facts: Mapping[str, object]) -> None:
        if self._records:
            # JSON has no NaN or infinity.
            plain = {
                name: None if isinstance(value, float) and not math.isfinite(value) else value
                for name, value in facts.items()
            }
            with self._records.open("a", encoding="utf-8") as file:
                print(json.dumps({"event": event, "time": time.time(), **plain}), file=file)

    def _summary(self, tag: str, headings: list[str], stats: Stats) -> None:
        epoch, shown = self._progress.epoch, _formatted(stats)
        if self._config.log.log_format == "json":
            line = json.dumps({"epoch": epoch} | {f"{tag}_{name}": v for name, v in shown.items()})
        else:
            listed = (f"{name} {value}" for name, value in shown.items())
            line = " | ".join([f"epoch {epoch:03d}", *headings, *listed])
        logging.getLogger(tag).info(line)

    def _training_stats(self, totals: Totals) -> Stats:
        progress, optimization = self._progress, self._config.optimization
        stats = {
            **_losses(totals),
            "wps": totals.tokens / totals.seconds,
            "ups": totals.batches / totals.seconds,
            **_sizes(totals),
            "num_updates": progress.num_updates,
            "lr": learning_rate(optimization, progress.num_updates, progress.epoch),
            "gnorm": totals.gradient_norm / totals.batches,
        }
        if optimization.clip_norm:
            stats["clip"] = 100 * totals.clipped / totals.batches
        if progress.loss_scale:
            stats["loss_scale"] = progress.loss_scale
        return stats | {"train_wall": totals.seconds, "wall": self.wall_seconds}


def _losses(totals: Totals) -> Stats:
    """For each target token, in base 2."""
    loss, nll_loss = (nats / totals.tokens / math.log(2) for nats in (totals.loss, totals.nll_loss))
    return {"loss": loss, "nll_loss": nll_loss, "ppl": 2**nll_loss}


def _sizes(totals: Totals) -> Stats:
    return {"wpb": totals.tokens / totals.batches, "bsz": totals.sentences / totals.batches}


def _formatted(stats: Stats) -> dict[str, str]:
    shown = {}
    for name, value in stats.items():
        decimals = _DECIMALS.get(name.removeprefix("best_"))
        rounded = value if decimals is None else round(value, decimals)
        shown[name] = str(value) if isinstance(value, int) else f"{rounded:g}"
    return shown
