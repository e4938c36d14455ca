"""Everything that training changes: made new or from a checkpoint, and turned into one."""

import torch

from mtdist.checkpoint.file import Checkpoint, Score, TrainingState
from mtdist.cluster.group import Group
from mtdist.config.options import shared_options
from mtdist.config.train import TrainConfig
from mtdist.model.transformer import Transformer
from mtdist.training.optimizer import Adam
from mtdist.training.parallelize import parallelize
from mtdist.training.starting import StartingPoint


class RunState:
    def __init__(
        self,
        config: TrainConfig,
        start: StartingPoint,
        device: torch.device,
        dtype: torch.dtype,
        group: Group,
    ) -> None:
        self._config, self.vocabularies = config, start.vocabularies
        self.run_id, self.progress = start.run_id, start.progress
        torch.manual_seed(config.optimization.seed)
        model = Transformer(config.model, *(len(v.dictionary) for v in start.vocabularies))
        self.parameters, self.gradients = parallelize(model, config.parallel, device, dtype, group)
        self.optimizer = Adam(self.parameters, config.optimization)

        if start.weights:
            self.parameters.fill(self.parameters.masters, start.weights)
        elif not self.parameters.is_sharded:
            # One seed gives slightly different numbers on different CPUs.
            group.broadcast(self.parameters.masters[0], source=0)
        self.parameters.publish()
        if start.optimizer:
            self.optimizer.load_state(start.optimizer)

    def snapshot(self, score: Score | None, *, keep: bool) -> Checkpoint:
        """A copy that further training leaves alone. Every rank calls it; writers `keep` it."""
        weights = self.parameters.gather(self.parameters.masters, keep=keep)
        training = TrainingState(
            run_id=self.run_id,
            options=shared_options(self._config),
            progress=self.progress.as_values(),
            optimizer=self.optimizer.gather_state(keep=keep),
            branch=len(self.progress.restores),
            score=score,
        )
        return Checkpoint(self._config.model, self.vocabularies, weights, training)
