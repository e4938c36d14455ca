"""Options of `mtdist train`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from mtdist.config.cluster import ClusterConfig
from mtdist.config.common import BPE_MARK, DataBinConfig, DeviceConfig, SubwordMark
from mtdist.config.decoding import SearchConfig
from mtdist.config.model import ModelConfig
from mtdist.config.options import (
    PER_NODE,
    CommaList,
    Flag,
    Probability,
    Text,
    UserPath,
    build,
    canonical,
    section,
)
from mtdist.errors import ConfigError


def _parse_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise ValueError("""should be JSON, such as '{"beam": 5}'""") from None


@section
class BatchConfig:
    """Batches."""

    train_subset: Text = "train"
    """The split to train on."""
    max_tokens: PositiveInt | None = None
    """The most tokens in a micro-batch: its sentences times the longest source or target.
    Default: 4096, or no limit if --batch-size is given."""
    batch_size: Annotated[PositiveInt | None, Flag(aliases=("--max-sentences",))] = None
    """The most sentences in a micro-batch."""
    required_batch_size_multiple: PositiveInt = 8
    """Cut micro-batches to a multiple of this many sentences."""
    update_freq: CommaList[PositiveInt] = (1,)
    """Micro-batches for each rank in an update. A comma list gives one value for each epoch."""

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens or (None if self.batch_size else 4096)


@section
class OptimizationConfig:
    """Optimization."""

    max_epoch: NonNegativeInt = 0
    """Stop after this epoch; 0 sets no limit."""
    max_update: NonNegativeInt = 0
    """Stop after this update; 0 sets no limit."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1
    """Decides the first weights, the batches and dropout."""
    criterion: Literal["label_smoothed_cross_entropy", "cross_entropy"] = (
        "label_smoothed_cross_entropy"
    )
    """The loss."""
    label_smoothing: Probability = 0.0
    """The probability that is spread over the wrong tokens."""
    sentence_avg: bool = False
    """Average the gradient over sentences, not over target tokens."""
    optimizer: Literal["adam"] = "adam"
    """The optimizer."""
    adam_betas: Annotated[CommaList[Probability], Field(min_length=2, max_length=2)] = (0.9, 0.999)
    """Decay rates of Adam's two averages."""
    adam_eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    weight_decay: Annotated[NonNegativeFloat, Flag(aliases=("--wd",))] = 0.0
    """Decoupled weight decay, on every parameter."""
    clip_norm: NonNegativeFloat = 0.0
    """Scale the gradient down to this norm; 0 never does."""
    lr: Annotated[CommaList[NonNegativeFloat], Flag(aliases=("--learning-rate",))] = (5e-4,)
    """The peak learning rate. With the fixed scheduler, a comma list gives one for each epoch."""
    lr_scheduler: Literal["fixed", "inverse_sqrt"] = "fixed"
    """How the learning rate moves after the warm-up."""
    warmup_updates: NonNegativeInt | None = None
    """Updates over which the learning rate rises. Default: 4000 for inverse_sqrt, or else 0."""
    warmup_init_lr: NonNegativeFloat = 0.0
    """Where inverse_sqrt's warm-up starts."""
    fp16_init_scale: PositiveFloat = 128
    """The first loss scale in fp16."""
    fp16_scale_window: PositiveInt | None = None
    """Updates without overflow after which the loss scale doubles. Default: 16384 divided by the
    micro-batches in an update."""
    min_loss_scale: PositiveFloat = 1e-4
    """Stop when overflows push the loss scale down to this."""

    def __post_init__(self) -> None:
        if self.criterion == "cross_entropy" and self.label_smoothing:
            raise ConfigError("--label-smoothing needs --criterion label_smoothed_cross_entropy.")
        if self.lr_scheduler == "inverse_sqrt" and len(self.lr) > 1:
            raise ConfigError("--lr-scheduler inverse_sqrt takes one --lr, not a list.")
        if self.lr_scheduler == "inverse_sqrt" and self.warmup_updates == 0:
            raise ConfigError("--lr-scheduler inverse_sqrt needs --warmup-updates of 1 or more.")


@section
class ValidationConfig:
    """Validation."""

    valid_subset: CommaList[Text] = ("valid",)
    """The splits to validate on. The first decides which checkpoint is best."""
    disable_validation: bool = False
    """Never validate."""
    validate_interval: PositiveInt = 1
    """Validate after every this many epochs."""
    validate_interval_updates: NonNegativeInt = 0
    """Also validate after every this many updates."""
    eval_bleu: bool = False
    """Also translate the validation splits and report sacreBLEU."""
    eval_bleu_args: Annotated[dict[str, Any], BeforeValidator(_parse_json)] | None = None
    """Beam search options for --eval-bleu, as JSON: '{"beam": 5, "max_len_a": 1.2}'."""
    eval_bleu_remove_bpe: Annotated[SubwordMark, Flag(bare=BPE_MARK)] = None
    """Join subwords before scoring: 'sentencepiece', or the continuation mark ('@@ ' if bare).
    Not needed if the data-bin has its sentencepiece model."""
    eval_bleu_detok: Literal["space", "moses"] = "space"
    """Undo this tokenisation before scoring."""
    eval_tokenized_bleu: bool = False
    """Score the text as it is, without sacreBLEU's tokeniser."""
    eval_bleu_print_samples: bool = False
    """Log a hypothesis and its reference at each validation."""
    best_checkpoint_metric: Literal["loss", "nll_loss", "ppl", "bleu"] = "loss"
    """The score that decides checkpoint_best."""
    maximize_best_checkpoint_metric: bool = False
    """Higher scores are better. Implied for bleu."""

    def __post_init__(self) -> None:
        if self.best_checkpoint_metric == "bleu" and not self.eval_bleu:
            raise ConfigError("--best-checkpoint-metric bleu needs --eval-bleu to compute it.")
        _ = self.search  # a bad value should not wait for the first validation

    @property
    def higher_is_better(self) -> bool:
        return self.maximize_best_checkpoint_metric or self.best_checkpoint_metric == "bleu"

    @property
    def search(self) -> SearchConfig:
        values = canonical(SearchConfig, self.eval_bleu_args or {}, "--eval-bleu-args")
        try:
            return build(SearchConfig, values)
        except ConfigError as error:
            raise ConfigError(f"--eval-bleu-args: {error}") from None


@section
class SaveDirConfig:
    """Checkpoints."""

    save_dir: Annotated[UserPath, PER_NODE] = Path("checkpoints")
    """The run's folder on this node. If any node's holds a checkpoint, the run resumes."""


@section
class CheckpointConfig(SaveDirConfig):
    """Checkpoints."""

    save_interval: PositiveInt = 1
    """Save after every this many epochs."""
    save_interval_updates: NonNegativeInt = 0
    """Also validate and save after every this many updates."""
    no_epoch_checkpoints: Annotated[bool, PER_NODE] = False
    """Keep only the last and the best checkpoint of the epochs."""
    no_save: bool = False
    """Save no checkpoints."""


@section
class LogConfig:
    """Logging."""

    log_interval: Annotated[PositiveInt, PER_NODE] = 100
    """Updates between train_inner lines."""
    log_format: Annotated[Literal["simple", "json"], PER_NODE] = "simple"
    """The form of the lines with statistics."""


@section
class TrainConfig:
    """Train a transformer on a data-bin, on one machine or several."""

    data_bin: DataBinConfig
    batches: BatchConfig
    model: ModelConfig
    optimization: OptimizationConfig
    validation: ValidationConfig
    checkpoints: CheckpointConfig
    log: LogConfig
    device: DeviceConfig
    cluster: ClusterConfig
