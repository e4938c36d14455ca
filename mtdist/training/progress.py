"""Where a run stands. With the weights and the optimizer, this is all that a resume needs."""

from dataclasses import dataclass, field, fields

from pydantic import TypeAdapter

from mtdist.config.options import Values
from mtdist.data.batching import EpochPlan


@dataclass
class Totals:
    """Sums over some updates or validation batches, on all ranks. Losses are in nats."""

    loss: float = 0.0
    nll_loss: float = 0.0
    tokens: int = 0
    sentences: int = 0
    batches: int = 0
    """Updates, in training."""
    gradient_norm: float = 0.0
    clipped: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


@dataclass
class BestScore:
    measure: str
    """The metric and the data. Scores of another measure cannot be compared with this one."""
    value: float
    validations: int = 1
    """How many scores it is the best of."""


@dataclass
class Progress:
    plan: EpochPlan
    """The plan that the current epoch began with."""
    epoch: int = 1
    next_micro_batch: int = 0
    num_updates: int = 0
    epoch_totals: Totals = field(default_factory=Totals)
    best: BestScore | None = None
    loss_scale: float | None = None
    """None unless the run is in fp16."""
    updates_in_a_row: int = 0
    skips_in_a_row: int = 0

    def begin_next_epoch(self, plan: EpochPlan) -> None:
        self.plan, self.epoch, self.next_micro_batch = plan, self.epoch + 1, 0
        self.epoch_totals = Totals()

    def note_score(self, score: float, measure: str, higher_is_better: bool) -> bool:
        """Whether this validation score is the best so far."""
        measure = f"{'highest' if higher_is_better else 'lowest'} {measure}"
        if self.best is None or self.best.measure != measure:
            self.best = BestScore(measure, score)
            return True
        self.best.validations += 1
        if is_best := score > self.best.value if higher_is_better else score < self.best.value:
            self.best.value = score
        return is_best

    def as_values(self) -> Values:
        return dict(TypeAdapter(Progress).dump_python(self))

    @staticmethod
    def from_values(values: Values) -> "Progress":
        return TypeAdapter(Progress).validate_python(values)
