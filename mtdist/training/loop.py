"""The training loop: epochs of updates, and when to validate, save and stop."""

import logging
import math
import signal

import torch

from mtdist.checkpoint.folder import BEST, LAST
from mtdist.cluster.backend import Connection
from mtdist.cluster.bandwidth import all_reduce_seconds
from mtdist.cluster.messages import Saved
from mtdist.cluster.worker_side import SupervisorLink
from mtdist.config.common import Precision
from mtdist.config.train import TrainConfig
from mtdist.config.yaml_files import config_as_yaml
from mtdist.errors import InterruptError
from mtdist.files import atomic_file
from mtdist.model.device import DTYPES
from mtdist.training.agenda import Agenda, agenda_after_step, limit_reached
from mtdist.training.folders import claim_folder, synchronize
from mtdist.training.gradients import ReplicatedGradients
from mtdist.training.inputs import TrainingData
from mtdist.training.link_cost import LinkCost
from mtdist.training.overflow import OverflowPolicy, diverged
from mtdist.training.reporting import Reporter, validation_stats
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
        self._connection, group = connection, connection.group
        self._state = state = RunState(config, data, device, DTYPES[precision])
        logger.info(f"num. model params: {state.parameters.size:,}")
        self._validator = Validator(state.model, data, config, group, supervisor.heartbeat)

        self._folder = folder = claim_folder(config.checkpoints.save_dir, group)
        if synchronize(folder, group, supervisor.heartbeat):
            state.restore(folder)
        else:
            state.begin(group)
        self._progress = progress = state.progress
        if not config.checkpoints.no_save:  # the weights and Adam's two averages, saved twice
            folder.require_room(2 * 3 * state.parameters.master.nbytes)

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
        start = {"run_id": state.run_id, "num_updates": progress.num_updates}
        self._reporter.record("start", start | {"precision": precision} | connection.facts)
        if folder.is_writer:
            with atomic_file(folder.path / "config.yaml") as partial:
                partial.write_text(config_as_yaml(config), encoding="utf-8")

    def train(self) -> None:
        if self._connection.busbw and not self._limit_reached():
            self._link_cost(self._connection.busbw).log()
        while not (limit := self._limit_reached()):
            self._train_epoch()
        logger.info("Stopping training due to %s", limit)
        logger.info("done training in %.1f seconds", self._reporter.wall_seconds)

    def _train_epoch(self) -> None:
        progress, epoch = self._progress, self._progress.epoch
        micro_batches = progress.plan.micro_batches(self._data.train, epoch)
        per_update = self._micro_batches_per_update(epoch)
        updates_in_epoch = math.ceil(len(micro_batches) / per_update)
        logger.info("begin training epoch %d", epoch)
        while progress.epoch == epoch and not self._limit_reached():
            first = progress.next_micro_batch
            progress.next_micro_batch = min(first + per_update, len(micro_batches))
            result = self._step(micro_batches[first : progress.next_micro_batch], progress)
            if result.totals is None:
                self._overflows.note_overflow()
            else:
                self._overflows.note_update()
                progress.num_updates += 1
                progress.epoch_totals += result.totals
                self._reporter.update(result.totals, first // per_update + 1, updates_in_epoch)
            agenda = agenda_after_step(
                self._config,
                progress,
                ends_epoch=progress.next_micro_batch == len(micro_batches),
                updated=result.totals is not None,
            )
            self._follow(agenda, result.stop_signal)

    def _follow(self, agenda: Agenda, stop_signal: int) -> None:
        progress, epoch = self._progress, self._progress.epoch
        is_sound, is_best = self._validate() if agenda.validate else (True, False)
        if agenda.ends_epoch or agenda.is_final:
            logger.info("end of epoch %d (average epoch stats below)", epoch)
            self._reporter.epoch()
        if agenda.is_final and not is_sound:
            raise diverged(progress)
        if agenda.ends_epoch:
            progress.begin_next_epoch(self._data.plan)

        is_saved = False
        if (agenda.save or is_best or stop_signal) and not self._config.checkpoints.no_save:
            if is_saved := is_sound and not self._overflows.weights_are_suspect:
                self._save([*agenda.names, *([BEST] if is_best else [])], epoch)
            else:
                logger.warning("not saving over a good checkpoint while the numbers overflow")
        if stop_signal and not agenda.is_final:
            when = f"by {signal.Signals(stop_signal).name} after update {progress.num_updates}"
            outcome = "The same command resumes the run." if is_saved else "It was not saved."
            raise InterruptError(f"Stopped {when}. {outcome}", stop_signal)

    def _validate(self) -> tuple[bool, bool]:
        """Report on every split. Says if the losses are finite, and if there is a new best."""
        progress, config = self._progress, self._config.validation
        metric, is_sound, is_best = config.best_checkpoint_metric, True, False
        for corpus in self._data.valid:
            logger.info('begin validation on "%s" subset', corpus.name)
            stats = validation_stats(self._validator.validate(corpus))
            stats["num_updates"] = progress.num_updates
            is_sound &= math.isfinite(stats["loss"])
            if is_sound and corpus is self._data.valid[0]:
                measure = f"{metric} on {corpus.fingerprint}"
                is_best = progress.note_score(stats[metric], measure, config.higher_is_better)
                if progress.best and progress.best.validations > 1:
                    stats[f"best_{metric}"] = progress.best.value
            self._reporter.validation(corpus.name, stats)
        return is_sound, is_best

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

    def _link_cost(self, busbw: float) -> LinkCost:
        group, epoch = self._connection.group, self._progress.epoch
        micro_batch = self._progress.plan.micro_batches(self._data.train, epoch)[0]
        gradient_bytes = self._step.gradients.total.nbytes
        return LinkCost(
            link_seconds=all_reduce_seconds(gradient_bytes, group.world_size, busbw),
            micro_batch_seconds=max(group.all_gather_list(self._step.rehearse(micro_batch))),
            micro_batches=self._micro_batches_per_update(epoch),
            world_size=group.world_size,
        )

    def _micro_batches_per_update(self, epoch: int) -> int:
        ranks = self._config.cluster.distributed_world_size or 1
        return ranks * for_epoch(self._config.batches.update_freq, epoch)

    def _limit_reached(self) -> str | None:
        progress = self._progress
        return limit_reached(self._config.optimization, progress.epoch, progress.num_updates)
