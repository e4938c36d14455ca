"""The training loop: epochs of updates, and when to validate, save and stop."""

import logging
import math
import signal

import torch

from mtdist.checkpoint.folder import BEST, LAST
from mtdist.cluster.backend import Connection
from mtdist.cluster.messages import Saved
from mtdist.cluster.worker_side import SupervisorLink
from mtdist.config.common import Precision
from mtdist.config.train import TrainConfig
from mtdist.config.yaml_files import config_as_yaml
from mtdist.errors import InterruptError
from mtdist.files import atomic_file
from mtdist.model.device import DTYPES
from mtdist.training.folders import claim_folder, synchronize
from mtdist.training.gradients import ReplicatedGradients
from mtdist.training.inputs import TrainingData
from mtdist.training.overflow import OverflowPolicy
from mtdist.training.progress import BestScore
from mtdist.training.reporting import Reporter, Stats, validation_stats
from mtdist.training.schedule import for_epoch
from mtdist.training.state import RunState
from mtdist.training.step import TrainingStep
from mtdist.training.validation import Validator

logger = logging.getLogger(__name__)


class Run:
    """Every rank runs the same loop on the same state, so none needs to be told what is next."""

    def __init__(
        self,
        config: TrainConfig,
        data: TrainingData,
        device: torch.device,
        precision: Precision,
        connection: Connection,
        supervisor: SupervisorLink,
    ) -> None:
        self._config, self._data, self._supervisor = config, data, supervisor
        group = connection.group
        self._state = state = RunState(config, data, device, DTYPES[precision])
        logger.info(f"num. model params: {state.parameters.size:,}")
        self._validator = Validator(state.model, data, config, group, supervisor.heartbeat)

        self._folder = folder = claim_folder(config.checkpoints.save_dir, group)
        if checkpoint := synchronize(folder, group, supervisor.heartbeat):
            state.restore(checkpoint)
        else:
            state.begin(group)
        self._progress = progress = state.progress

        gradients = ReplicatedGradients(state.parameters, group)
        self._step = TrainingStep(
            state.model,
            gradients,
            state.optimizer,
            data.train,
            config.optimization,
            group,
            supervisor,
        )
        self._overflows = OverflowPolicy(
            config.optimization, precision, self._micro_batches_per_update(epoch=1), progress
        )
        records = folder.path / "metrics.jsonl" if folder.is_writer else None
        self._reporter = Reporter(config, progress, records)
        start = {
            "run_id": state.run_id,
            "num_updates": progress.num_updates,
            "precision": precision,
        }
        self._reporter.record("start", start | connection.facts)
        if folder.is_writer:
            with atomic_file(folder.path / "config.yaml") as partial:
                partial.write_text(config_as_yaml(config), encoding="utf-8")

    def train(self) -> None:
        while not (limit := self._limit_reached(self._progress.epoch)):
            self._train_epoch()
        logger.info("Stopping training due to %s", limit)
        logger.info("done training in %.1f seconds", self._reporter.wall_seconds)

    def _train_epoch(self) -> None:
        progress, epoch = self._progress, self._progress.epoch
        micro_batches = progress.plan.micro_batches(self._data.train, epoch)
        per_update = self._micro_batches_per_update(epoch)
        updates_in_epoch = math.ceil(len(micro_batches) / per_update)
        logger.info("begin training epoch %d", epoch)
        while progress.epoch == epoch and not self._limit_reached(epoch):
            taken = micro_batches[progress.next_micro_batch :][:per_update]
            result = self._step(taken, progress)
            progress.next_micro_batch += len(taken)
            if result.totals is None:
                self._overflows.note_overflow()
            else:
                self._overflows.note_update()
                progress.num_updates += 1
                progress.epoch_totals += result.totals
                position = math.ceil(progress.next_micro_batch / per_update)
                self._reporter.update(result.totals, position, updates_in_epoch)
            ends_epoch = progress.next_micro_batch == len(micro_batches)
            self._after_update(ends_epoch, result.totals is not None, result.stop_signal)

    def _after_update(self, ends_epoch: bool, was_taken: bool, stop_signal: int) -> None:
        progress, saving, validation = (
            self._progress,
            self._config.checkpoints,
            self._config.validation,
        )
        epoch, updates = progress.epoch, progress.num_updates

        def every(epochs: int = 0, steps: int = 0) -> bool:
            after_epoch = ends_epoch and epochs > 0 and epoch % epochs == 0
            return after_epoch or (was_taken and steps > 0 and updates % steps == 0)

        is_final = self._limit_reached(epoch + ends_epoch) is not None
        names = []
        if every(epochs=saving.save_interval) and not saving.no_epoch_checkpoints:
            names.append(f"checkpoint{epoch}")
        if is_periodic := every(steps=saving.save_interval_updates):
            names.append(f"checkpoint_{epoch}_{updates}")
        is_due = every(validation.validate_interval, validation.validate_interval_updates)
        if (is_due or is_periodic or is_final) and self._validate():
            names.append(BEST)
        should_save = names or every(epochs=saving.save_interval) or is_final or stop_signal

        if ends_epoch or is_final:
            logger.info("end of epoch %d (average epoch stats below)", epoch)
            self._reporter.epoch()
        if ends_epoch:
            progress.begin_next_epoch(self._data.plan)
        if should_save and not saving.no_save:
            self._save(names, epoch)
        if stop_signal and not is_final:
            outcome = "Nothing is saved." if saving.no_save else "The same command resumes the run."
            name = signal.Signals(stop_signal).name
            raise InterruptError(
                f"Stopped by {name} after update {updates}. {outcome}", stop_signal
            )

    def _validate(self) -> bool:
        """Report on every split, and say whether the first has a new best score."""
        is_best = False
        for corpus in self._data.valid:
            logger.info('begin validation on "%s" subset', corpus.name)
            stats = validation_stats(self._validator.validate(corpus))
            stats["num_updates"] = self._progress.num_updates
            if corpus is self._data.valid[0]:
                is_best = self._track_best(stats, corpus.fingerprint)
            self._reporter.validation(corpus.name, stats)
        return is_best

    def _track_best(self, stats: Stats, data_fingerprint: str) -> bool:
        validation, best = self._config.validation, self._progress.best
        metric, sign = validation.best_checkpoint_metric, 1 if validation.higher_is_better else -1
        measure = f"{'highest' if sign > 0 else 'lowest'} {metric} on {data_fingerprint}"
        score = stats[metric]
        if best and best.measure != measure:
            best = None
        if is_best := math.isfinite(score) and (not best or sign * score > sign * best.value):
            self._progress.best = BestScore(measure, score)
        if best:
            stats[f"best_{metric}"] = score if is_best else best.value
        return is_best

    def _save(self, names: list[str], epoch: int) -> None:
        if self._folder.is_writer:
            self._folder.save(self._state.as_checkpoint(), names)
        self._supervisor.send(Saved())
        logger.info(
            "Saved checkpoint %s (epoch %d @ %d updates)%s",
            self._folder.file(LAST),
            epoch,
            self._progress.num_updates,
            f", also as {' and '.join(names)}" if names else "",
        )

    def _micro_batches_per_update(self, epoch: int) -> int:
        ranks = self._config.cluster.distributed_world_size or 1
        return ranks * for_epoch(self._config.batches.update_freq, epoch)

    def _limit_reached(self, epoch: int) -> str | None:
        """The limit, if any, that forbids another update in `epoch`."""
        limits, updates = self._config.optimization, self._progress.num_updates
        if 0 < limits.max_update <= updates:
            return f"num_updates: {updates} >= max_update: {limits.max_update}"
        if 0 < limits.max_epoch < epoch:
            return f"epoch: {epoch - 1} >= max_epoch: {limits.max_epoch}"
        return None
