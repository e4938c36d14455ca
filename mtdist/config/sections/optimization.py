"""These options set the loss, the optimizer, its learning rate, and when to stop."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from mtdist.config.options import Flag, find_non_defaults, section, to_flag
from mtdist.config.value_types import CommaList, Probability
from mtdist.errors import ConfigError

Scheduler = Literal[
    "fixed", "inverse_sqrt", "cosine", "polynomial_decay", "reduce_lr_on_plateau", "trapezoid"
]
ModelPart = Literal["embeddings", "encoder", "decoder"]

_SCHEDULER_OPTIONS: dict[Scheduler, set[str]] = {
    "fixed": {"force_anneal", "lr_shrink"},
    "inverse_sqrt": {"warmup_init_lr"},
    "cosine": {"warmup_init_lr", "lr_period_updates", "t_mult", "lr_shrink"},
    "polynomial_decay": {"total_num_update", "end_learning_rate", "power"},
    "reduce_lr_on_plateau": {"warmup_init_lr", "lr_shrink", "lr_patience", "lr_threshold"},
    "trapezoid": {"warmup_init_lr", "lr_decay_share", "lr_decay_by_time"},
}
_INVERSE_SQRT_WARMUP = 4000
_MIN_AVERAGE_DECAY = 0.5


@section
class ScheduleConfig:
    """Learning rate."""

    lr: Annotated[CommaList[NonNegativeFloat], Flag(aliases=("--learning-rate",))] = (5e-4,)
    """The peak learning rate. With the fixed scheduler, a comma list gives one rate for each epoch,
    and its last rate holds from then on."""
    lr_scheduler: Scheduler | None = None
    """How the learning rate changes after the warm-up: fixed, inverse_sqrt (in proportion to
    1/sqrt(update)), cosine, polynomial_decay, reduce_lr_on_plateau or trapezoid. Default: fixed,
    but see --warmup-updates."""
    warmup_updates: NonNegativeInt | None = None
    """The number of updates over which the learning rate rises. Default: without --lr-scheduler, a
    tenth of the run (ten epochs if it has no end), and at most 4000. With --lr-scheduler
    inverse_sqrt, 4000. With any other --lr-scheduler, including fixed, 0."""
    warmup_init_lr: float = -1
    """The learning rate at which the warm-up starts. Default: 0, or --min-lr with cosine. A
    negative value also means the default."""
    min_lr: float | None = None
    """With cosine: the rate at the end of each period. With other schedulers, this is fairseq's old
    name for --stop-min-lr."""
    lr_shrink: Annotated[float, Field(gt=0, le=10)] = 0.1
    """Multiply the learning rate by this: in each epoch from --force-anneal on (fixed), after each
    period (cosine), or when validation stops improving (reduce_lr_on_plateau)."""
    force_anneal: Annotated[PositiveInt | None, Flag(aliases=("--fa",))] = None
    """With the fixed scheduler: multiply the learning rate by --lr-shrink in every epoch from epoch
    N on."""
    lr_period_updates: float = -1
    """With cosine: the length of the first period, in updates. Default: the updates from the end of
    the warm-up to --max-update."""
    t_mult: Annotated[float, Field(ge=1)] = 1.0
    """With cosine: each period is this many times as long as the one before."""
    total_num_update: PositiveFloat | None = None
    """With polynomial_decay: the update at which the decay ends. Default: --max-update."""
    end_learning_rate: NonNegativeFloat = 0.0
    """With polynomial_decay: the rate at the end of the decay."""
    power: PositiveFloat = 1.0
    """With polynomial_decay: the exponent."""
    lr_patience: NonNegativeInt = 0
    """With reduce_lr_on_plateau: how many epochs may pass without a better validation score before
    the rate shrinks."""
    lr_threshold: NonNegativeFloat = 1e-4
    """With reduce_lr_on_plateau: the relative gain that counts as better."""
    lr_decay_share: Annotated[float, Field(gt=0, le=1)] = 0.7
    """With trapezoid: the fraction of the run, at its end, over which the learning rate falls
    linearly to 0. It needs --max-epoch or --max-update."""
    lr_decay_by_time: bool = False
    """With trapezoid: if --stop-time-hours would end the run first, let the learning rate fall to
    0 by that time."""

    def __post_init__(self) -> None:
        if self.scheduler != "fixed" and len(self.lr) > 1:
            raise ConfigError(f"--lr-scheduler {self.lr_scheduler} takes one --lr, not a list.")
        if self.lr_scheduler == "inverse_sqrt" and self.warmup_updates == 0:
            raise ConfigError("--lr-scheduler inverse_sqrt needs --warmup-updates of 1 or more.")
        if 0 < self.lr_period_updates < 1:
            raise ConfigError("--lr-period-updates must be 1 or more.")
        if self.lr_scheduler == "cosine" and not 0 <= (self.min_lr or 0) < self.lr[0]:
            raise ConfigError("--lr-scheduler cosine needs a --min-lr from 0 to below --lr.")

    @property
    def scheduler(self) -> Scheduler:
        return self.lr_scheduler or "fixed"

    @property
    def is_named(self) -> bool:
        """Whether the user has set a schedule, which then behaves as it does in fairseq."""
        named = (self.lr_scheduler, self.warmup_updates, self.force_anneal)
        return len(self.lr) > 1 or any(value is not None for value in named)

    @property
    def warmup(self) -> int:
        """The number of warm-up updates, with the scheduler's default applied."""
        default = _INVERSE_SQRT_WARMUP if self.lr_scheduler == "inverse_sqrt" else 0
        return default if self.warmup_updates is None else self.warmup_updates

    @property
    def unused_flags(self) -> list[str]:
        """The flags that were set, but that only other schedulers read."""
        others = set().union(*_SCHEDULER_OPTIONS.values()) - _SCHEDULER_OPTIONS[self.scheduler]
        return [to_flag(name) for name in find_non_defaults(self) if name in others]


@section
class OptimizationConfig:
    """Optimization."""

    max_epoch: NonNegativeInt = 0
    """Stop after this epoch; 0 sets no limit."""
    max_update: NonNegativeInt = 0
    """Stop after this update; 0 sets no limit."""
    stop_time_hours: NonNegativeFloat = 0
    """Stop after this many hours of training, including the time before each resume; 0 sets no
    limit."""
    stop_min_lr: float = -1
    """Stop at the end of an epoch if the learning rate has fallen to this; -1 sets no limit."""
    patience: int = -1
    """Stop after this many validations in a row without a new best; 0 or less sets no limit."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1
    """The seed for the initial weights, the batches and dropout."""
    criterion: Literal["label_smoothed_cross_entropy", "cross_entropy"] = (
        "label_smoothed_cross_entropy"
    )
    """The loss function."""
    label_smoothing: Probability = 0.0
    """The share of each target token's probability that is given to the other tokens. 0 turns
    smoothing off, and 0.1 is usual."""
    word_dropout: Probability = 0.0
    """Replace this fraction of the encoder's and the decoder's input tokens with <unk>, which
    reduces overfitting on a small corpus."""
    rdrop_alpha: Annotated[float, Field(ge=0, le=1000)] = 0.0
    """The weight of R-Drop, which reduces overfitting; 0 turns it off. Each pair is computed twice
    with different dropout, and the symmetric KL divergence of the two predictions is added to the
    loss. It doubles the time and the activation memory, but see the next two options."""
    rdrop_decoder_only: bool = False
    """With R-Drop: compute the encoder once and only the decoder twice, which is faster."""
    rdrop_start: Annotated[float, Field(ge=0, le=1)] = 0.0
    """With R-Drop: begin only after this fraction of the run, since a model does not overfit at
    first. Without --max-epoch or --max-update, R-Drop begins at once."""
    sentence_avg: bool = False
    """Average the gradient over sentences, not over target tokens."""
    freeze: Annotated[CommaList[ModelPart] | None, BeforeValidator(lambda parts: parts or None)] = (
        None
    )
    """Do not train these parts: a comma list of embeddings, encoder and decoder, such as
    encoder,embeddings. The embeddings include the output layer. The encoder and the decoder include
    their own embeddings, so with --share-all-embeddings, freezing either also freezes all
    embeddings and the output layer. An empty list freezes nothing."""
    optimizer: Literal["adam", "muon"] = "adam"
    """The optimizer. muon uses Muon for the weight matrices of the layers, and Adam for the other
    weights. It does not work with --ddp-backend fully_sharded."""
    muon_momentum: Probability = 0.95
    """Muon's Nesterov momentum."""
    adam_betas: Annotated[CommaList[Probability], Field(min_length=2, max_length=2)] = (0.9, 0.999)
    """The decay rates of Adam's first and second moments."""
    adam_eps: PositiveFloat = 1e-8
    """The constant that is added to Adam's denominator."""
    weight_decay: Annotated[NonNegativeFloat, Flag(aliases=("--wd",))] = 0.0
    """Decoupled weight decay, on every parameter that is trained."""
    clip_norm: NonNegativeFloat = 0.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    average_decay: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Keep a running average of the weights, which is what mtdist validates, saves and exports.
    Each update keeps this share of the average, such as 0.999, but less early in a run; 0 turns
    the average off. After --reset-optimizer, training goes on from the average."""
    fp16_init_scale: Annotated[float, Field(gt=0, le=2**64)] = 128
    """The initial loss scale in fp16."""
    fp16_scale_window: PositiveInt | None = None
    """Updates without overflow after which the loss scale doubles. Default: 16384 divided by the
    micro-batches in an update."""
    min_loss_scale: PositiveFloat = 1e-4
    """Stop when overflows push the loss scale down to this."""
    schedule: ScheduleConfig

    def __post_init__(self) -> None:
        if self.criterion == "cross_entropy" and self.label_smoothing:
            raise ConfigError("--label-smoothing needs --criterion label_smoothed_cross_entropy.")
        if 0 < self.average_decay < _MIN_AVERAGE_DECAY:  # OpenNMT's flag gives the other share
            raise ConfigError(
                "--average-decay is the share of the average that an update keeps. Did you mean "
                f"{1 - self.average_decay:g}?"
            )
        if {"encoder", "decoder"} <= set(self.freeze or ()):
            raise ConfigError(
                "--freeze with both encoder and decoder leaves nothing to train, since each "
                "includes its embeddings. Leave one of them out."
            )
        scheduler = self.schedule.lr_scheduler
        if scheduler in ("cosine", "polynomial_decay") and self.decay_updates <= 0:
            own = "--lr-period-updates" if scheduler == "cosine" else "--total-num-update"
            raise ConfigError(
                f"--lr-scheduler {scheduler} needs {own}, or a --max-update beyond the warm-up."
            )
        if scheduler == "trapezoid" and not (self.max_epoch or self.max_update):
            raise ConfigError("--lr-scheduler trapezoid needs --max-epoch or --max-update.")

    @property
    def has_limit(self) -> bool:
        """Whether a flag is sure to end the run."""
        schedule = self.schedule
        decays_to_0 = schedule.scheduler == "polynomial_decay" and not schedule.end_learning_rate
        limits = (self.max_epoch, self.max_update, self.stop_time_hours, self.patience)
        return decays_to_0 or any(limit > 0 for limit in limits)

    @property
    def decay_updates(self) -> float:
        """The number of updates in polynomial_decay's decay, or in cosine's first period."""
        schedule = self.schedule
        if schedule.lr_scheduler == "cosine" and schedule.lr_period_updates > 0:
            return schedule.lr_period_updates
        end = schedule.total_num_update if schedule.lr_scheduler == "polynomial_decay" else None
        return (end or self.max_update) - schedule.warmup

    @property
    def lowest_useful_rate(self) -> float:
        """The learning rate at which the run stops."""
        old_spelling = None if self.schedule.lr_scheduler == "cosine" else self.schedule.min_lr
        return self.stop_min_lr if old_spelling is None else max(self.stop_min_lr, old_spelling)
