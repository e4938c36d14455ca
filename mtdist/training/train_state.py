"""This module defines the counters and scores that a run needs, besides its tensors, to resume.

Checkpoints store these classes by their field names. A new field needs a default, and renaming or
removing one needs a new checkpoint format.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields

from pydantic import ConfigDict, TypeAdapter, ValidationError

from mtdist.checkpoint.file import ResumeState, Score, Tensors, UnknownFeatureError
from mtdist.config.options import Values
from mtdist.config.sections.optimization import OptimizationConfig
from mtdist.data.batching import EpochPlan
from mtdist.training.result import Scores

Stats = dict[str, float]
"""Statistics by the names that they have in the log."""


@dataclass
class StepStats:
    """These sums cover some updates or validation batches, on all ranks. Losses are in nats."""

    loss: float = 0.0
    nll_loss: float = 0.0
    tokens: int = 0
    sentences: int = 0
    batches: int = 0
    """The number of updates in training, and of batches in validation."""
    gradient_norm: float = 0.0
    clipped: int = 0
    """The number of updates whose gradient was clipped."""
    seconds: float = 0.0

    def __add__(self, other: "StepStats") -> "StepStats":
        return StepStats(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def compute_losses(self, sentence_avg: bool) -> Stats:
        """Return the losses in bits per target token. With `sentence_avg`, `loss` is per pair."""
        loss = self.loss / (self.sentences if sentence_avg else self.tokens) / math.log(2)
        nll_loss = self.nll_loss / self.tokens / math.log(2)
        # The perplexity of a diverging run would overflow a float.
        return {"loss": loss, "nll_loss": nll_loss, "ppl": 2 ** min(nll_loss, 1000)}

    def compute_batch_sizes(self) -> Stats:
        """Return the mean number of target tokens and of sentences in a batch."""
        return {"wpb": self.tokens / self.batches, "bsz": self.sentences / self.batches}


@dataclass
class BestScore:
    """This class tracks the best validation score so far, and counts towards early stopping."""

    score: Score
    num_validations: int = 1
    """The number of scores of which this one is the best."""
    num_bad_validations: int = 0
    """The number of validations in a row without improvement, which `--patience` limits."""
    from_fairseq: bool = False
    """Whether the weights with this score are in a checkpoint_best.pt that fairseq wrote."""
    patience_was_reset: bool = False
    """Whether a score counts as an improvement if it beats only `best_since_patience_reset`."""
    best_since_patience_reset: Score | None = None
    num_updates: int | None = None
    """The update after which this score was reached, if that is known."""
    scores: Scores = field(default_factory=dict)
    """All scores of the same validation."""


@dataclass
class PlateauState:
    """The reduce_lr_on_plateau scheduler keeps this state between epochs."""

    best: Score | None = None
    num_bad_epochs: int = 0
    num_reductions: int = 0
    """The number of times that the learning rate was multiplied by `--lr-shrink`."""


@dataclass
class DefaultWarmup:
    """A run that names no schedule chooses this warm-up once, before its first update."""

    updates: int = 0
    seconds: float = 0.0
    """The longest time that the warm-up may take under `--stop-time-hours`, or else 0."""
    began_at: float = 0.0
    """The value of `TrainState.seconds` when the warm-up began."""


@dataclass(frozen=True)
class RestoreRequest:
    """Flags make this request, to start from a checkpoint or to reset parts of a run's state."""

    file: str | None
    """The path as the user typed it, or None for the run's own last checkpoint."""
    resets: list[str]
    """The parts to reset, named as in the `--reset-PART` flags."""
    sha256: str | None = None
    """The hash of the file that was read for the request."""


@dataclass
class TrainState:
    """This class holds a run's position in its data and its schedule, the same on every rank."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    plan: EpochPlan
    """The batch plan that the current epoch began with."""
    epoch: int = 1
    next_micro_batch: int = 0
    """The index in the plan of the next micro-batch to train on."""
    epoch_fraction: float = 0.0
    """The fraction of the current epoch's micro-batches that is done."""
    num_updates: int = 0
    seconds: float = 0.0
    """The time spent on the run so far, without the work that was lost to faults."""
    epoch_totals: StepStats = field(default_factory=StepStats)
    best: BestScore | None = None
    best_bleu: float | None = None
    """The highest validation BLEU so far, even if another metric decides `best`."""
    latest_scores: Scores = field(default_factory=dict)
    """The scores of the latest validation. They are a checkpoint's own if it has a score."""
    initial_scores: Scores = field(default_factory=dict)
    """The scores before the first update, in a run from text that fine-tunes a model."""
    score_resets: int = 0
    """The number of times that the best score was reset. It is part of each comparison key."""
    plateau_scheduler: PlateauState = field(default_factory=PlateauState)
    default_warmup: DefaultWarmup = field(default_factory=DefaultWarmup)
    loss_scale: float | None = None
    """The current loss scale of an fp16 run, and None in any other precision."""
    updates_since_overflow: int = 0
    consecutive_overflows: int = 0
    stage: int = 0
    """A number that rises whenever the run is restored, reset or given other training data."""
    restores: list[RestoreRequest] = field(default_factory=list)
    """The requests that have been applied, and so are not applied again."""
    shard_fingerprints: list[str] = field(default_factory=list)
    """The fingerprint of each shard of the training data. It is empty until they are recorded."""

    def begin_next_epoch(self, plan: EpochPlan) -> None:
        self.plan, self.epoch, self.next_micro_batch = plan, self.epoch + 1, 0
        self.epoch_fraction, self.epoch_totals = 0.0, StepStats()

    def compute_fraction_done(self, config: OptimizationConfig) -> float:
        """Return the higher of the fractions done of `--max-epoch` and `--max-update`, or 0."""
        epochs = self.epoch - 1 + self.epoch_fraction
        limits = ((epochs, config.max_epoch), (self.num_updates, config.max_update))
        return min(1, max((done / limit for done, limit in limits if limit), default=0))

    def record_score(self, score: Score) -> bool:
        """Count a validation score, and return whether it is an improvement."""
        if (best := self.best) is None:
            self.best = BestScore(score)
            return True
        best.num_validations += 1
        best.num_bad_validations += 1
        if score.signed_value > best.score.signed_value:
            self.best = BestScore(score, best.num_validations)
            return True
        recent = best.best_since_patience_reset
        if best.patience_was_reset and (not recent or score.signed_value > recent.signed_value):
            best.best_since_patience_reset, best.num_bad_validations = score, 0
            return True
        return False

    def record_all_scores(self, scores: Scores, score: Score | None) -> None:
        """Keep all scores of a validation, after `record_score` has counted its `score`."""
        self.latest_scores = scores
        if self.best and self.best.score is score:
            self.best.num_updates, self.best.scores = self.num_updates, scores

    def has_exhausted_patience(self, patience: int) -> bool:
        return self.best is not None and 0 < patience <= self.best.num_bad_validations

    def reset_patience(self) -> None:
        """Count the patience from the next score. The best score so far remains the best."""
        if best := self.best:
            best.patience_was_reset, best.best_since_patience_reset = True, None
            best.num_bad_validations = 0
        self.plateau_scheduler.best, self.plateau_scheduler.num_bad_epochs = None, 0

    def has_other_data(self, fingerprints: Collection[str]) -> bool:
        """Return whether these shards differ from those that the run has trained on."""
        if self.shard_fingerprints:
            return set(self.shard_fingerprints) != set(fingerprints)
        return self.plan.corpus_fingerprint not in fingerprints

    def reset(self, parts: Collection[str], first_plan: EpochPlan) -> None:
        """Reset the named parts as fairseq's `--reset-PART` flags do."""
        if "dataloader" in parts:
            self.epoch = 0
            self.begin_next_epoch(first_plan)
        if "optimizer" in parts:
            self.num_updates = self.updates_since_overflow = self.consecutive_overflows = 0
            self.loss_scale = None
        if "optimizer" in parts or "lr_scheduler" in parts:
            self.plateau_scheduler = PlateauState()
        if "optimizer" in parts or "meters" in parts:
            self.best, self.best_bleu, self.score_resets = None, None, self.score_resets + 1
            self.latest_scores, self.initial_scores = {}, {}
        if "meters" in parts:
            self.default_warmup.began_at -= self.seconds
            self.seconds, self.epoch_totals = 0.0, StepStats()

    def to_resume_state(
        self, run_id: str, options: Values, optimizer: Tensors, score: Score | None = None
    ) -> ResumeState:
        """Return the part of a checkpoint that a run resumes from."""
        return ResumeState(run_id, options, self.to_values(), optimizer, score)

    def to_values(self) -> Values:
        """Return the fields in types that JSON can hold."""
        return dict(TypeAdapter(TrainState).dump_python(self))

    @staticmethod
    def from_values(values: Values) -> "TrainState":
        """Invert `to_values`, and refuse a field that this version does not know."""
        try:
            return TypeAdapter(TrainState).validate_python(values)
        except ValidationError as error:
            name = ".".join(map(str, error.errors()[0]["loc"]))
            raise UnknownFeatureError("The checkpoint", f"the training state '{name}'") from None
