"""One update. Its result depends on its micro-batches, and not on which rank computes which."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mtdist.cluster.group import Group
from mtdist.cluster.worker_side import SupervisorLink
from mtdist.config.train import OptimizationConfig
from mtdist.data.data_bin import ParallelCorpus
from mtdist.data.indexed import Indices
from mtdist.model.device import default_generator
from mtdist.model.packing import pack_pairs
from mtdist.model.transformer import Transformer
from mtdist.training.gradients import ReplicatedGradients
from mtdist.training.optimizer import Adam
from mtdist.training.progress import Progress, Totals
from mtdist.training.schedule import learning_rate


@dataclass(frozen=True)
class StepResult:
    totals: Totals | None
    """None if the gradient was not finite, in which case the weights are as they were."""
    stop_signal: int
    """Not 0 if a signal has asked any rank to stop."""


@dataclass(frozen=True)
class TrainingStep:
    model: Transformer
    gradients: ReplicatedGradients
    optimizer: Adam
    corpus: ParallelCorpus
    config: OptimizationConfig
    group: Group
    supervisor: SupervisorLink

    def __call__(self, micro_batches: Sequence[Indices], progress: Progress) -> StepResult:
        started, device, config = time.perf_counter(), self.model.device, self.config
        loss_scale = progress.loss_scale or 1.0
        losses, tokens, sentences = torch.zeros(2, dtype=torch.float64, device=device), 0, 0

        self.gradients.clear()
        mine = range(self.group.rank, len(micro_batches), self.group.world_size)
        for index in mine:
            _seed_dropout(device, config.seed, progress.num_updates, index)
            batch = pack_pairs(*self.corpus.take(micro_batches[index]), device)
            loss = self.model(batch, config.label_smoothing, loss_scale)
            self.gradients.add(loss.smoothed, is_last=index == mine[-1])
            losses += torch.stack(loss).detach()
            tokens, sentences = tokens + len(batch.target), sentences + len(micro_batches[index])
            self.supervisor.heartbeat()
        norm = self.gradients.sum_over_ranks()

        *sums, raw_norm = torch.cat([losses, norm[None]]).tolist()  # waits for the device
        report = [[*sums, tokens, sentences], raw_norm, self.supervisor.stop_signal]
        outputs, raw_norms, signals = zip(*self.group.all_gather_list(report), strict=True)
        if not all(map(math.isfinite, raw_norms)):
            return StepResult(None, max(signals))

        totals = sum((Totals(*output) for output in outputs), Totals(batches=1))
        scale = 1 / (loss_scale * (totals.sentences if config.sentence_avg else totals.tokens))
        # Unlike devices round the norm differently, and all must clip alike.
        totals.gradient_norm = raw_norms[0] * scale
        if 0 < config.clip_norm < totals.gradient_norm:
            scale *= config.clip_norm / (totals.gradient_norm + 1e-6)
            totals.clipped = 1
        rate = learning_rate(config, progress.num_updates, progress.epoch)
        self.optimizer.step(self.gradients.total.mul_(scale), rate, progress.num_updates)
        totals.seconds = time.perf_counter() - started
        return StepResult(totals, max(signals))

    def rehearse(self, micro_batch: Indices) -> float:
        """The seconds that this rank takes over a micro-batch. Changes nothing."""
        seconds = []
        for _ in range(2):  # the first pass also prepares the kernels
            started = time.perf_counter()
            batch = pack_pairs(*self.corpus.take(micro_batch), self.model.device)
            self.gradients.add(self.model(batch).smoothed, is_last=False)
            self.gradients.total[0].item()  # waits for the device
            seconds.append(time.perf_counter() - started)
            self.supervisor.heartbeat()
        return min(seconds)


def _seed_dropout(device: torch.device, seed: int, update: int, micro_batch: int) -> None:
    mixed = np.random.SeedSequence([seed, update, micro_batch]).generate_state(1, np.uint64)
    default_generator(device).manual_seed(int(mixed[0]))
