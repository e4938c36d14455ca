"""This module drives the real training step, without a trainer, a supervisor or any files."""

from types import SimpleNamespace

from mtdist.data.batching import BatchLimits
from mtdist.training.load_balance import MicroBatchAssigner
from mtdist.training.model_state import ModelState
from mtdist.training.parallel.timing import RankTimings
from mtdist.training.saving.starting import StartingPoint
from mtdist.training.step import TrainingStep
from mtdist.training.train_state import TrainState


def make_step(config, tokenizer, group, device, precision, weights=None):
    start = StartingPoint("", config.model, tokenizer, TrainState(plan=None), weights or {})
    state = ModelState(config, start, device, precision, group)
    assigner = MicroBatchAssigner(group, BatchLimits(None), state.parameters.is_sharded)
    timings = RankTimings(group.world_size, may_suggest_balance=False)
    supervisor = SimpleNamespace(stop_signal=0, wants_regroup=False, seconds=0, heartbeat=bool)
    return TrainingStep(state, assigner, timings, config, group, supervisor)


def take_update(step, corpus, micro_batches):
    """Train on the micro-batches, count the update, and return its statistics."""
    stats, _ = step(corpus, micro_batches)
    step.state.train_state.num_updates += 1
    return stats
