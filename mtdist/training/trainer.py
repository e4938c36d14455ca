"""This module holds the training loop, which updates, validates, saves and stops."""

import logging
import math
import signal
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from mtdist.checkpoint.file import Score
from mtdist.cluster.net.messages import Ended
from mtdist.cluster.worker.backend import Connection
from mtdist.cluster.worker.supervisor_link import RestartRequested
from mtdist.config.commands.train import TrainConfig
from mtdist.data.corpus import Indices, ParallelCorpus
from mtdist.errors import InterruptError
from mtdist.model.protocol import TranslationModel
from mtdist.training.data import TrainingData
from mtdist.training.dry_run import dry_run
from mtdist.training.due_actions import DueActions, find_due_actions, find_stop_reason
from mtdist.training.loss_scaler import DivergedError, LossScaler
from mtdist.training.model_state import ModelState
from mtdist.training.optim.schedule import step_plateau_scheduler
from mtdist.training.parallel.drift import repair_drift
from mtdist.training.reports.expected_time import ExpectedTime
from mtdist.training.reports.monitor import Monitor
from mtdist.training.reports.reporter import Reporter
from mtdist.training.result import Scores
from mtdist.training.saving.saver import Saver, SaveRequest
from mtdist.training.step import ControlSignals, TrainingStep
from mtdist.training.train_state import StepStats, TrainState
from mtdist.training.validation.text_validator import TextValidator
from mtdist.training.validation.validator import Validator, make_score, select_scores

logger = logging.getLogger(__name__)

_UPDATES_BETWEEN_DRIFT_CHECKS = 100


class _Assessment(NamedTuple):
    """An assessment says what is known about the current weights."""

    is_finite: bool
    """Whether the weights give a finite loss, as far as is known."""
    score: Score | None = None
    """The score on the first validation split, if the weights were validated."""
    is_best: bool = False


@dataclass
class Trainer:
    """This class runs the training loop of one rank.

    Every rank has the same `TrainState`, so all ranks take each decision alike without messages.
    """

    config: TrainConfig
    data: TrainingData
    connection: Connection
    state: ModelState
    step: TrainingStep
    loss_scaler: LossScaler
    validator: Validator | TextValidator
    saver: Saver
    reporter: Reporter
    monitor: Monitor
    _saved_at: float = field(init=False)
    """The run's time at the last save, in seconds."""
    _seconds_of_earlier_attempts: float = field(init=False)
    _current_corpus: ParallelCorpus | None = None
    _expected_time: ExpectedTime | None = None
    """The forecast of a run from text, until it has been logged."""
    _is_starting: bool = True
    """Whether this attempt has yet to take a step."""

    @property
    def _train_state(self) -> TrainState:
        return self.state.train_state

    def train(self) -> None:
        """Train until a limit is reached. A stop signal or a returning node raises an exception."""
        self._saved_at = self._seconds_of_earlier_attempts = self._train_state.seconds
        while not (stop_reason := self._find_stop_reason()):
            self._train_epoch()
        self.saver.require_saved()
        logger.info(stop_reason)
        logger.info("done training in %.1f seconds", self.reporter.wall_seconds)

    def _train_epoch(self) -> None:
        """Train on the rest of the current epoch, or until a limit is reached."""
        train_state, epoch = self._train_state, self._train_state.epoch
        corpus = self.data.open_corpus(epoch)
        micro_batches = train_state.plan.make_micro_batches(corpus, epoch)
        if corpus is not self._current_corpus:
            self._begin_corpus(corpus, micro_batches)
            self._validate_starting_model()
        per_update = self.config.count_micro_batches_per_update(epoch)
        updates_in_epoch = math.ceil(len(micro_batches) / per_update)
        logger.info("begin training epoch %d", epoch)
        while train_state.epoch == epoch and not self._find_stop_reason():
            start = train_state.next_micro_batch
            end = train_state.next_micro_batch = min(start + per_update, len(micro_batches))
            upcoming = micro_batches[end : end + per_update]
            stats, signals = self.step(corpus, micro_batches[start:end], upcoming)
            self._is_starting = False
            train_state.epoch_fraction = end / len(micro_batches)
            train_state.seconds = self._seconds_of_earlier_attempts + signals.worker_seconds
            if stats is None:  # the gradient overflowed, so the step made no update
                self.loss_scaler.record_overflow()
            else:
                self._record_update(stats, start // per_update + 1, updates_in_epoch)
            due = find_due_actions(
                self.config,
                train_state,
                ends_epoch=end == len(micro_batches),
                updated=stats is not None,
                saved_at=self._saved_at,
            )
            self._run_due_actions(due, signals)

    def _record_update(self, stats: StepStats, position: int, updates_in_epoch: int) -> None:
        """Count and report the update that is number `position` in its epoch."""
        self.loss_scaler.record_update()
        self._train_state.num_updates += 1
        self._train_state.epoch_totals += stats
        self.monitor.record_update(stats)
        self.reporter.report_update(stats, position, updates_in_epoch)
        forecast = self._expected_time
        if forecast and forecast.log_if_known(self.monitor.recent_updates, updates_in_epoch):
            self._expected_time = None

    def _begin_corpus(self, corpus: ParallelCorpus, micro_batches: list[Indices]) -> None:
        """Log a corpus. For the attempt's first one, also check that its batches fit in memory."""
        self.data.log_corpus(corpus, self._train_state.plan.find_usable_pairs(corpus))
        if self._current_corpus is None:
            dry_run(self.step, self.validator, self.data, self.connection, micro_batches)
            if isinstance(self.validator, TextValidator):
                tokens = sum(int(valid.target.lengths.sum()) for valid in self.data.valid)
                self._expected_time = ExpectedTime(
                    self.config, self._train_state, tokens, self.validator.search_seconds
                )
        self._current_corpus = corpus

    def _validate_starting_model(self) -> None:
        """Score and save a model that is fine-tuned on text, so that the best is never worse."""
        train_state = self._train_state
        is_finetuning = any(request.file for request in train_state.restores)
        is_untouched = not (train_state.num_updates or train_state.best)
        if is_finetuning and is_untouched and self.data.valid and self.config.is_from_text:
            logger.info("validating the model before the first update")
            with self.monitor.show_activity("validating"):
                weights = self._validate()
            train_state.initial_scores = train_state.latest_scores
            self._save(train_state.epoch, (), weights)

    def _run_due_actions(self, due: DueActions, signals: ControlSignals) -> None:
        """Validate, end the epoch, save and end the attempt, each only if it is due."""
        train_state, epoch = self._train_state, self._train_state.epoch
        ends_attempt = bool(signals.stop_signal or signals.wants_regroup)
        self._synchronize_weights(force=due.validate or due.save or ends_attempt)

        weights = _Assessment(is_finite=not self.loss_scaler.keeps_overflowing)
        if due.validate:
            with self.monitor.show_activity("validating"):
                weights = self._validate()
        if due.ends_epoch or self._find_stop_reason():
            self.reporter.report_epoch()
        if due.ends_epoch:
            if weights.score:
                step_plateau_scheduler(
                    self.config.optimization.schedule, train_state, weights.score
                )
            train_state.begin_next_epoch(self.data.plan(epoch + 1))
        ends_run = self._find_stop_reason() is not None
        if ends_run and not weights.is_finite:
            raise DivergedError(train_state.num_updates)

        may_be_kept_best = weights.score and self.config.checkpoints.keep_best_checkpoints > 0
        is_saved = False
        if due.save or weights.is_best or may_be_kept_best or ends_run or ends_attempt:
            is_saved = self._save(epoch, due.checkpoint_names, weights)
        if ends_attempt and not ends_run:
            self._end_attempt(signals, is_saved)

    def _synchronize_weights(self, *, force: bool) -> None:
        """Make the ranks' weights equal, if `force` is set or the regular interval has passed."""
        state, started = self.state, time.perf_counter()
        if state.outer:
            if not (force or state.outer.local_updates >= self.config.link.sync_every):
                return
            state.outer.step()
            self.reporter.note_time(seconds := time.perf_counter() - started)
            self.monitor.note_link_time(seconds)
        updates = self._train_state.num_updates
        if state.average:  # only now are the weights the same on all ranks
            state.average.update(updates)
        is_check_due = state.outer or force or not updates % _UPDATES_BETWEEN_DRIFT_CHECKS
        if is_check_due and (ranks := repair_drift(state, self.connection.group)):
            self.reporter.report_drift(ranks)

    def _validate(self) -> _Assessment:
        """Validate on every split and log the results. The first split gives the score."""
        state = self.state
        # An average stays finite for a while after the trained weights have broken.
        is_finite = not state.average or all(
            self.validator.has_finite_loss(state.gather_model(), corpus)
            for corpus in self.data.valid[:1]
        )
        state.swap_average()
        assessment = self._validate_model(state.gather_model(), is_finite)
        state.swap_average()
        return assessment

    def _validate_model(self, model: TranslationModel, is_finite: bool) -> _Assessment:
        train_state, metric = self._train_state, self.config.validation.best_checkpoint_metric
        score, is_best = None, False
        scores: Scores = {}
        for corpus in self.data.valid:
            by_name = self.validator.validate_by_name(model, corpus)
            scores |= select_scores(by_name)
            for stats in by_name.values():
                stats["num_updates"] = train_state.num_updates
            stats = by_name[corpus.name]
            is_finite &= math.isfinite(stats["loss"])
            if is_finite and corpus is self.data.valid[0]:
                bleu_tokenizer = self.validator.choose_bleu_tokenizer(corpus)
                resets = train_state.score_resets
                score = make_score(stats[metric], corpus, self.config, resets, bleu_tokenizer)
                is_best = train_state.record_score(score)
                if "bleu" in stats:
                    train_state.best_bleu = max(stats["bleu"], train_state.best_bleu or 0)
                if train_state.best and train_state.best.num_validations > 1:
                    stats[f"best_{metric}"] = train_state.best.score.value
            self.reporter.report_validation(by_name)
        train_state.record_all_scores(scores, score)
        return _Assessment(is_finite, score, is_best)

    def _save(self, epoch: int, extra_names: tuple[str, ...], weights: _Assessment) -> bool:
        """Begin saving a checkpoint if that is allowed, and return whether it is."""
        if self.config.checkpoints.no_save:
            return False
        if not weights.is_finite:
            logger.warning("not saving over a good checkpoint while the numbers overflow")
            return False
        best = self._train_state.best
        may_be_best = not (best and best.from_fairseq)
        with self.monitor.show_activity("saving"):
            self.saver.save(self.state, SaveRequest(epoch, extra_names, weights.score, may_be_best))
        self._saved_at = self._train_state.seconds
        return True

    def _end_attempt(self, signals: ControlSignals, is_saved: bool) -> None:
        """Stop for a signal, or restart with a returning node if a checkpoint was just saved."""
        after = f"after update {self._train_state.num_updates}"
        if number := signals.stop_signal:
            self.saver.require_saved()
            outcome = "The same command resumes the run." if is_saved else "It was not saved."
            raise InterruptError(
                f"Stopped by {signal.Signals(number).name} {after}. {outcome}", number
            )
        if is_saved:
            self.saver.finish()
            detail = f"a node has come back, and joins the run {after}."
            raise RestartRequested(Ended(cause="regrouping", detail=detail))

    def _find_stop_reason(self) -> str | None:
        return find_stop_reason(
            self.config.optimization, self._train_state, is_starting=self._is_starting
        )
