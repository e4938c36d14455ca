"""This module builds the model and its optimizer from a starting point, and saves them again."""

import gc
import logging
from itertools import chain

import torch
from torch import Tensor

from mtdist.checkpoint.file import Checkpoint, Score, Tensors
from mtdist.cluster.worker.group import Group
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import flatten_shared
from mtdist.config.sections.device import Precision
from mtdist.errors import ConfigError
from mtdist.model.cpu.linear import use_int8
from mtdist.model.device import DTYPES
from mtdist.model.factory import build_model
from mtdist.model.protocol import TranslationModel
from mtdist.training.memory_need import require_room
from mtdist.training.optim.adam import Adam
from mtdist.training.optim.muon import Muon
from mtdist.training.optim.outer import OuterOptimizer
from mtdist.training.optim.weight_average import WeightAverage
from mtdist.training.parallel.parallelize import parallelize
from mtdist.training.parallel.parameters import FlatParameters, LocalTensors, Parameters
from mtdist.training.precision import agree_on_muon_dtype
from mtdist.training.saving.starting import StartingPoint

logger = logging.getLogger(__name__)


class ModelState:
    """This class holds what training changes: weights, gradients, optimizers and `TrainState`."""

    def __init__(
        self,
        config: TrainConfig,
        start: StartingPoint,
        device: torch.device,
        precision: Precision,
        group: Group,
    ) -> None:
        self._precision, dtype = precision, DTYPES[precision]
        self._config, self.tokenizer = config, start.tokenizer
        self.run_id, self.train_state = start.run_id, start.train_state
        self._pretrained, saving = start.pretrained, config.checkpoints
        model = _build_starting_model(config, start, group)
        if precision == "int8":
            use_int8(model)
        require_room(model, config, device, dtype, group.world_size)
        scratch = saving.save_dir if saving.save_dir.is_dir() and not saving.no_save else None
        parameters, self.gradients = parallelize(
            model, config.parallel, config.link, device, dtype, group, scratch
        )
        self.parameters = parameters
        _log_trainable_share(config, parameters)

        if config.optimization.optimizer == "muon":
            assert isinstance(parameters, FlatParameters)
            muon_dtype = agree_on_muon_dtype(precision, device, group)
            self.optimizer: Adam = Muon(parameters, config.optimization, muon_dtype)
        else:
            self.optimizer = Adam(parameters, config.optimization)
        self.outer: OuterOptimizer | None = None
        self._moments = dict(self.optimizer.moments)
        if config.link.sync_every > 1 and group.world_size > 1:
            self.outer = OuterOptimizer(parameters, config.link, group)
            self._moments["outer_momentum"] = [self.outer.momentum]
        self.average: WeightAverage | None = None
        if decay := config.optimization.average_decay:
            self.average = WeightAverage(parameters, decay, self.train_state.num_updates)
        self._load_moments(start.optimizer)

    @property
    def replicas(self) -> list[Tensor]:
        """The vectors of weights and moments that must be equal on all ranks."""
        if self.parameters.is_sharded:
            return []
        # With --sync-every, each rank's inner optimizer has moments of its own.
        shared = [[self.outer.momentum]] if self.outer else self._moments.values()
        return [*self.parameters.replicas, *chain(*shared), *self._averaged]

    def gather_model(self) -> TranslationModel:
        """Return a model that computes without the other ranks. Every rank must call this."""
        parameters = self.parameters
        if not parameters.is_sharded:
            return parameters.model
        weights = parameters.gather_weights()
        model = build_model(self._config.model, self.tokenizer, weights, self._pretrained)
        if self._precision == "int8":
            use_int8(model)
        return model.to(parameters.device, parameters.dtype)

    def swap_average(self) -> None:
        """Exchange the model's weights with their running average, if the run keeps one."""
        if self.average:
            self.average.swap()

    def release_memory(self) -> None:
        """Free the weights and the training state of a finished run. They are unusable after it."""
        parameters, moments = self.parameters, chain(*self._moments.values(), self._averaged)
        weights = () if parameters.is_sharded else parameters.model.parameters()
        for tensor in (*weights, *parameters.masters, *self.gradients.totals, *moments):
            if (storage := tensor.untyped_storage()).resizable():  # unless numpy has seen it
                storage.resize_(0)

    def snapshot(self, score: Score | None, *, keep: bool) -> Checkpoint:
        """Return a checkpoint that further training does not change.

        Every rank must call this method. Only a rank that passes `keep` gets the tensors.
        """
        weights = self.parameters.gather_weights(self._averaged, keep=keep)
        trained = {"master": self.parameters.masters} if self.average else {}
        moments = {
            f"{kind}.{name}": whole
            for kind, tensors in (self._moments | trained).items()
            if self.train_state.num_updates  # until then they hold nothing of their own
            for name, whole in self.parameters.gather(tensors, keep=keep).items()
        }
        options = flatten_shared(self._config)
        if choices := self._config.preparation.choices:
            options["choices"] = choices
        training = self.train_state.to_resume_state(self.run_id, options, moments, score)
        model = self._config.model
        base_names = self.parameters.frozen_names if model.lora_rank else ()
        return Checkpoint(model, self.tokenizer, weights, training, self._pretrained, base_names)

    @property
    def _averaged(self) -> LocalTensors:
        return self.average.tensors if self.average else ()

    def _load_moments(self, stored: Tensors) -> None:
        """Load each kind of moment that is stored. The moments of frozen weights are ignored.

        If the stored weights were an average, training goes on from the trained ones.
        """
        names = self.parameters.trainable
        for kind, tensors in (self._moments | {"master": self.parameters.masters}).items():
            if not any(key.startswith(f"{kind}.") for key in stored):
                continue
            # Moments that start at zero late in a run miss Adam's bias correction.
            if missing := [name for name in names if f"{kind}.{name}" not in stored]:
                # A run applies a reset only once, and --finetune-from-model includes this one.
                is_spent = "optimizer" in self._config.restore.resets
                reset = "" if is_spent else "add --reset-optimizer, "
                raise ConfigError(
                    f"The checkpoint has no optimizer state for {len(missing)} weights that were "
                    f"frozen and would now be trained, such as {missing[0]}.\nKeep the earlier "
                    f"--freeze, {reset}or start from the checkpoint with "
                    "--finetune-from-model and another --save-dir."
                )
            self.parameters.fill(tensors, {name: stored[f"{kind}.{name}"] for name in names})
        self.parameters.copy_masters_to_model()
        if self.outer:
            self.outer.begin_round()


def _build_starting_model(
    config: TrainConfig, start: StartingPoint, group: Group
) -> TranslationModel:
    """Return the same model on every rank. It takes the weights away from `start`."""
    torch.manual_seed(config.optimization.seed)
    weights, start.weights = start.weights, {}  # so that each is freed once it is on the device
    if start.pretrained:
        gc.collect()  # the networks that read and adapted these weights still hold them, in cycles
    model = build_model(config.model, start.tokenizer, weights or None, start.pretrained).train()
    model.freeze(config.optimization.freeze or ())
    if not weights:
        for parameter in model.parameters():  # one seed gives other numbers on another CPU
            group.broadcast(parameter.data, source=0)
        if config.optimization.freeze:
            logger.warning(
                "--freeze keeps random weights, since this run starts from scratch. To start "
                "from a trained model, use --finetune-from-model and a new --save-dir."
            )
    return model


def _log_trainable_share(config: TrainConfig, parameters: Parameters) -> None:
    parts, rank = config.optimization.freeze, config.model.lora_rank
    flags = [f"--lora-rank {rank}"] * bool(rank) + [f"--freeze {','.join(parts or ())}"] * bool(
        parts
    )
    if flags:
        counts = f"{parameters.trainable_size:,} of {parameters.size:,}"
        logger.info("%s: training %s parameters", " ".join(flags), counts)
