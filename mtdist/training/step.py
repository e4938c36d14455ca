"""One update. Its result depends on its micro-batches, and not on which rank computes which."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtdist.cluster.group import Group
from mtdist.cluster.worker_side import SupervisorLink
from mtdist.config.optimization import OptimizationConfig
from mtdist.data.data_bin import ParallelCorpus
from mtdist.data.indexed import Indices
from mtdist.model.device import default_generator
from mtdist.model.packing import pack_pairs
from mtdist.training.dealing import Dealer, Pass
from mtdist.training.memory import computing
from mtdist.training.progress import Totals
from mtdist.training.schedule import learning_rate
from mtdist.training.state import RunState


class News(NamedTuple):
    """What only some ranks may know, and all must act on alike. Each is the ranks' highest."""

    stop_signal: int
    wants_regroup: bool
    worker_seconds: float


@dataclass(frozen=True)
class TrainingStep:
    state: RunState
    dealer: Dealer
    config: OptimizationConfig
    group: Group
    supervisor: SupervisorLink

    def __call__(
        self, corpus: ParallelCorpus, micro_batches: Sequence[Indices]
    ) -> tuple[Totals | None, News]:
        """The totals are None if the gradient was not finite; the weights are then as they were."""
        started, config, link = time.perf_counter(), self.config, self.supervisor
        gradients, progress = self.state.gradients, self.state.progress
        losses = torch.zeros(2, dtype=torch.float64, device=self.state.parameters.device)
        tokens = sentences = 0

        gradients.clear()
        passes = self.dealer.deal(corpus, micro_batches)
        for work in passes:
            loss = self._forward_and_backward(corpus, work, is_last=work is passes[-1])
            if work.weight:
                losses += loss
                tokens += int(corpus.target.lengths[work.pairs].sum())
                sentences += len(work.pairs)
        norm = gradients.sum_over_ranks()

        *sums, raw_norm = torch.cat([losses, norm[None]]).tolist()  # waits for the device
        own_news = News(link.stop_signal, link.wants_regroup, link.seconds)
        reports = self.group.all_gather_list([[*sums, tokens, sentences], raw_norm, own_news])
        outputs, raw_norms, all_news = zip(*reports, strict=True)
        news = News(*map(max, zip(*all_news, strict=True)))
        if not all(map(math.isfinite, raw_norms)):
            return None, news

        totals = sum((Totals(*output) for output in outputs), Totals(batches=1))
        sample_size = totals.sentences if config.sentence_avg else totals.tokens
        scale = 1 / ((progress.loss_scale or 1.0) * sample_size)
        # Unlike devices round the norm differently, and all must clip alike.
        totals.gradient_norm = raw_norms[0] * scale
        if 0 < config.clip_norm < totals.gradient_norm:
            scale *= config.clip_norm / (totals.gradient_norm + 1e-6)
            totals.clipped = 1
        rate = learning_rate(config, progress)
        self.state.optimizer.step(gradients.totals, scale, rate, progress.num_updates)
        totals.seconds = time.perf_counter() - started
        return totals, news

    def rehearse(self, corpus: ParallelCorpus, micro_batch: Indices) -> float:
        """The seconds that this rank takes over a micro-batch. Changes nothing."""
        started = time.perf_counter()
        for pairs in self.dealer.slices(corpus, micro_batch):
            self._forward_and_backward(corpus, Pass(pairs, (0, 0)), is_last=False)
        self.state.gradients.totals[0].flatten()[:1].tolist()  # waits for the device
        return time.perf_counter() - started

    def _forward_and_backward(self, corpus: ParallelCorpus, work: Pass, *, is_last: bool) -> Tensor:
        """Add the pass to the gradients, and return its two losses."""
        parameters, progress = self.state.parameters, self.state.progress
        _seed_dropout(parameters.device, self.config.seed, progress.num_updates, *work.place)
        with computing("training", corpus, work.pairs):
            batch = pack_pairs(*corpus.take(work.pairs), parameters.device)
            gradient_scale = work.weight * (progress.loss_scale or 1.0)
            loss = parameters.model(batch, self.config.label_smoothing, gradient_scale)
            self.state.gradients.add(loss.smoothed, is_last=is_last)
        self.supervisor.heartbeat()
        return torch.stack(loss).detach()


def _seed_dropout(device: torch.device, *key: int) -> None:
    mixed = np.random.SeedSequence(key).generate_state(1, np.uint64)
    default_generator(device).manual_seed(int(mixed[0]))
