"""This module computes one update. The result does not depend on which rank computes what."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtdist.cluster.worker.group import Group
from mtdist.cluster.worker.supervisor_link import SupervisorLink
from mtdist.config.commands.train import TrainConfig
from mtdist.data.corpus import Indices, ParallelCorpus
from mtdist.model.cross_entropy import Loss
from mtdist.model.device import get_default_generator
from mtdist.training.load_balance import MicroBatchAssigner, WorkItem, count_tokens_and_sentences
from mtdist.training.model_state import ModelState
from mtdist.training.optim.schedule import compute_learning_rate, compute_rdrop_alpha
from mtdist.training.out_of_memory import restart_if_out_of_memory
from mtdist.training.parallel.timing import RankTiming, RankTimings, Stopwatch
from mtdist.training.train_state import StepStats


class ControlSignals(NamedTuple):
    """All ranks act on these signals together, so each field is the maximum over the ranks."""

    stop_signal: int
    wants_regroup: bool
    worker_seconds: float


class _RankReport(NamedTuple):
    """Each rank gets this report on an update from every rank."""

    stats: StepStats
    """The rank's loss, NLL, target tokens and sentences."""
    grad_norm: float
    """The norm of the summed gradient, before it is divided by the sample size and loss scale."""


@dataclass(frozen=True)
class TrainingStep:
    """A step computes the gradients, sums them over the ranks, and updates the weights."""

    state: ModelState
    assigner: MicroBatchAssigner
    timings: RankTimings
    config: TrainConfig
    group: Group
    supervisor: SupervisorLink

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.state.parameters.device)

    def __call__(
        self,
        corpus: ParallelCorpus,
        micro_batches: Sequence[Indices],
        upcoming: Sequence[Indices] = (),
    ) -> tuple[StepStats | None, ControlSignals]:
        """Train on the micro-batches of all ranks. If gradients overflow, the stats are None.

        Meanwhile, the corpus loads this rank's share of the `upcoming` micro-batches.
        """
        started = time.perf_counter()
        speeds = self.timings.speeds if self.config.link.balance else ()
        passes = self.assigner.assign(corpus, micro_batches, speeds)
        if wanted := passes + self.assigner.assign(corpus, upcoming, speeds):
            corpus.source.prefetch(np.concatenate([work.pairs for work in wanted]))
        losses_and_norm = self._compute_gradients(corpus, passes)
        reports, signals = self._exchange_reports(corpus, passes, losses_and_norm)
        if not all(math.isfinite(report.grad_norm) for report in reports):
            return None, signals  # the weights stay as they were

        stats = sum((report.stats for report in reports), StepStats(batches=1))
        if self.state.outer is None:
            # Different devices round the norm differently, so all ranks clip by that of rank 0.
            stats += self._clip_and_step(stats, reports[0].grad_norm)
        else:  # with --sync-every, each rank steps by its own gradient
            self.state.outer.local_updates += 1
            if (local := reports[self.group.rank]).stats.tokens:
                stats += self._clip_and_step(*local)
        stats.seconds = time.perf_counter() - started
        return stats, signals

    def _compute_gradients(self, corpus: ParallelCorpus, passes: Sequence[WorkItem]) -> Tensor:
        """Sum the gradients over this rank's passes, and then over the ranks.

        The result holds this rank's label-smoothed loss, its NLL, and the norm of the sum.
        """
        gradients, device = self.state.gradients, self.state.parameters.device
        losses: list[Tensor] = []
        alpha = compute_rdrop_alpha(self.config.optimization, self.state.train_state)
        self._stopwatch.start()
        gradients.clear()
        for work in passes:
            loss = self._forward_and_backward(corpus, work, alpha, is_last=work is passes[-1])
            losses += loss if work.weight else ()
        self._stopwatch.mark()
        by_pass = torch.stack(losses).view(-1, 2) if losses else torch.zeros(1, 2, device=device)
        return torch.cat([by_pass.sum(0, dtype=torch.float64), gradients.sum_over_ranks()[None]])

    def _forward_and_backward(
        self, corpus: ParallelCorpus, work: WorkItem, rdrop_alpha: float, *, is_last: bool
    ) -> Loss:
        """Add one pass to the gradients, and return its loss."""
        model, device = self.state.parameters.model, self.state.parameters.device
        config, train_state = self.config.optimization, self.state.train_state
        _seed_dropout(device, config.seed, train_state.num_updates, *work.position)
        with restart_if_out_of_memory("training", corpus, work.pairs):
            sources, targets = corpus.take(work.pairs)
            if rdrop_alpha:
                sources, targets = sources * (1 if config.rdrop_decoder_only else 2), targets * 2
            batch = model.make_batch(sources, targets, device, config.word_dropout)
            gradient_scale = work.weight * (train_state.loss_scale or 1.0)
            loss = model(batch, config.label_smoothing, gradient_scale, rdrop_alpha)
            self.state.gradients.add(loss.smoothed, is_last=is_last)
        self.supervisor.heartbeat()
        return Loss(loss.smoothed.detach(), loss.nll.detach())

    def _exchange_reports(
        self, corpus: ParallelCorpus, passes: Sequence[WorkItem], losses_and_norm: Tensor
    ) -> tuple[list[_RankReport], ControlSignals]:
        """Return every rank's report and the combined signals, and record the ranks' timings.

        This is the update's only wait for the device.
        """
        source_tokens, target_tokens, sentences = count_tokens_and_sentences(corpus, passes)
        timing, link = self._stopwatch.stop(source_tokens + target_tokens), self.supervisor
        own_signals = ControlSignals(link.stop_signal, link.wants_regroup, link.seconds)
        local = (target_tokens, sentences), timing, own_signals
        gathered = self.group.all_gather_with_numbers(local, losses_and_norm)
        _, timings, signals = zip(*(value for value, _ in gathered), strict=True)
        self.timings.record([RankTiming(*timing) for timing in timings])
        reports = [
            _RankReport(StepStats(smoothed, nll, *counts), norm)
            for (counts, _, _), (smoothed, nll, norm) in gathered
        ]
        return reports, ControlSignals(*map(max, zip(*signals, strict=True)))

    def _clip_and_step(self, stats: StepStats, grad_norm: float) -> StepStats:
        """Average the gradient over the batches in `stats`, clip it, and step the optimizer.

        The result holds the norm of the averaged gradient, and whether it was clipped.
        """
        config, train_state = self.config.optimization, self.state.train_state
        sample_size = stats.sentences if config.sentence_avg else stats.tokens
        scale = 1 / ((train_state.loss_scale or 1.0) * sample_size)
        norm = grad_norm * scale
        if is_clipped := 0 < config.clip_norm < norm:
            scale *= config.clip_norm / (norm + 1e-6)
        rate = compute_learning_rate(config, train_state)
        self.state.optimizer.step(self.state.gradients.totals, scale, rate, train_state.num_updates)
        return StepStats(gradient_norm=norm, clipped=int(is_clipped))

    def dry_run(self, corpus: ParallelCorpus, micro_batch: Indices) -> float:
        """Compute a micro-batch without updating anything, and return the seconds that it took."""
        # R-Drop may begin later, but must fit then.
        started, alpha = time.perf_counter(), self.config.optimization.rdrop_alpha
        for pairs in self.assigner.split_to_fit(corpus, micro_batch):
            self._forward_and_backward(corpus, WorkItem(pairs, (0, 0)), alpha, is_last=False)
        self.state.gradients.totals[0].flatten()[:1].tolist()  # waits for the device
        return time.perf_counter() - started


def _seed_dropout(device: torch.device, *key: int) -> None:
    """Seed the device's generator from `key`, so that any rank would draw the same masks."""
    seed = np.random.SeedSequence(key).generate_state(1, np.uint64)
    get_default_generator(device).manual_seed(int(seed[0]))
