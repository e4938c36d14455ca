"""Everything that training changes: made new, restored from a checkpoint, or turned into one."""

import logging
from pathlib import Path

import torch

from mtdist.checkpoint.file import Checkpoint, TrainingState, read_checkpoint, read_progress
from mtdist.checkpoint.folder import BEST, LAST, SaveFolder
from mtdist.cluster.group import Group
from mtdist.config.options import flag_name, flatten, shared_options
from mtdist.config.train import TrainConfig
from mtdist.errors import ConfigError
from mtdist.model.transformer import Transformer
from mtdist.training.folders import new_shared_id
from mtdist.training.inputs import TrainingData
from mtdist.training.optimizer import Adam
from mtdist.training.parameters import FlatParameters
from mtdist.training.progress import Progress

logger = logging.getLogger(__name__)

_MODEL_OPTIONS_THAT_MAY_CHANGE = {"arch", "dropout", "attention_dropout", "activation_dropout"}


class RunState:
    def __init__(
        self, config: TrainConfig, data: TrainingData, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._config, self._data = config, data
        torch.manual_seed(config.optimization.seed)
        self.model = Transformer(config.model, *(len(v.dictionary) for v in data.vocabularies))
        self.parameters = FlatParameters(self.model, device, dtype)
        self.optimizer = Adam(self.parameters, config.optimization)
        self.progress = Progress(data.plan)
        self.run_id = ""

    def begin(self, group: Group) -> None:
        self.run_id = new_shared_id(group)
        # One seed gives slightly different numbers on different CPUs.
        group.broadcast(self.parameters.master, source=0)
        self.parameters.publish()

    def restore(self, folder: SaveFolder) -> None:
        path = folder.file(LAST)
        checkpoint = read_checkpoint(path, for_training=True)
        assert checkpoint.training
        checkpoint.vocabularies.require_same_ids(self._data.vocabularies, path)
        if any(vocabulary.subwords for vocabulary in checkpoint.vocabularies):
            self._data.vocabularies = checkpoint.vocabularies  # the data-bin may lack that model
        self._compare_options(checkpoint.training, path)
        self.parameters.fill(self.parameters.master, checkpoint.weights)
        self.parameters.publish()
        self.optimizer.load_state(checkpoint.training.optimizer)
        self.run_id = checkpoint.training.run_id
        self.progress = progress = Progress.from_values(checkpoint.training.progress)
        logger.info(
            "Loaded checkpoint %s (epoch %d @ %d updates)",
            path,
            progress.epoch,
            progress.num_updates,
        )
        if folder.file(BEST).exists():  # it may be newer than the last one that is intact
            at_best = Progress.from_values(read_progress(folder.file(BEST)))
            if at_best.num_updates > progress.num_updates:
                progress.best = at_best.best
        self._reconcile_plans()

    def _reconcile_plans(self) -> None:
        progress, plan = self.progress, self._data.plan
        if not progress.next_micro_batch:
            progress.plan = plan
        elif progress.plan.corpus_fingerprint != plan.corpus_fingerprint:
            logger.warning("the training data has changed, so a new epoch begins")
            progress.begin_next_epoch(plan)
        elif not plan.limits.allows(progress.plan.limits):
            logger.warning("this epoch's batches exceed the new limits, so a new epoch begins")
            progress.begin_next_epoch(plan)
        elif progress.plan != plan:
            logger.warning("this epoch goes on with the batches that it began with")

    def as_checkpoint(self) -> Checkpoint:
        options, progress = shared_options(self._config), self.progress.as_values()
        training = TrainingState(self.run_id, options, progress, self.optimizer.state())
        weights = self.parameters.by_name(self.parameters.master)
        return Checkpoint(self._config.model, self._data.vocabularies, weights, training)

    def _compare_options(self, saved: TrainingState, path: Path) -> None:
        changes = {
            name: f"{flag_name(name)} was {saved.options[name]} and is {value}"
            for name, value in shared_options(self._config).items()
            if saved.options.get(name, value) != value
        }
        shape = flatten(self._config.model).keys() - _MODEL_OPTIONS_THAT_MAY_CHANGE
        if conflicts := [change for name, change in changes.items() if name in shape]:
            raise ConfigError(
                f"{path} holds a model of another shape: {'; '.join(conflicts)}.\n"
                "Use the run's own flags (they are in its config.yaml), or another --save-dir."
            )
        if changes:
            logger.info("changed since the checkpoint: %s", "; ".join(changes.values()))
