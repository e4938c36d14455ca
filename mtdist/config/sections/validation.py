"""These options say when training validates, and which score picks the best checkpoint."""

from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveInt

from mtdist.config.options import Flag, section
from mtdist.config.sections.decoding import SentenceSplitConfig
from mtdist.config.sections.scoring import TranslationScoringConfig
from mtdist.config.value_types import CommaList, Text
from mtdist.errors import ConfigError

ERROR_RATE_NEEDS_SPEECH = "--best-checkpoint-metric wer and cer are for speech. Use bleu or chrf."


@section
class ValidationConfig:
    """Validation."""

    valid_subset: CommaList[Text] = ("valid",)
    """The splits to validate on, as a comma list. The first decides which checkpoint is best."""
    disable_validation: bool = False
    """Never validate."""
    validate_interval: PositiveInt = 1
    """Validate every N epochs."""
    validate_interval_updates: NonNegativeInt = 0
    """Also validate every N updates. 0 turns this off."""
    validate_after_updates: NonNegativeInt = 0
    """Do not validate before this update."""
    max_tokens_valid: PositiveInt | None = None
    """The most tokens in a validation batch. Default: the same limit as in training."""
    batch_size_valid: Annotated[PositiveInt | None, Flag(aliases=("--max-sentences-valid",))] = None
    """The most sentences in a validation batch. Default: the same limit as in training."""
    best_checkpoint_metric: Literal["loss", "nll_loss", "ppl", "bleu", "chrf", "wer", "cer"] = (
        "loss"
    )
    """The validation score that decides which checkpoint becomes checkpoint_best. bleu, chrf, wer
    and cer need --eval-bleu, and the last two are for speech."""
    maximize_best_checkpoint_metric: bool = False
    """Treat higher scores as better. This is automatic for bleu and chrf, and an error for the
    other scores."""
    scoring: TranslationScoringConfig
    splitting: SentenceSplitConfig

    def __post_init__(self) -> None:
        if self.selects_by_translations and not self.scoring.eval_bleu:
            raise ConfigError(
                f"--best-checkpoint-metric {self.best_checkpoint_metric} needs --eval-bleu to "
                "compute it."
            )
        is_minimized = not (self.higher_is_better or self.disable_validation)
        if self.maximize_best_checkpoint_metric and is_minimized:
            raise ConfigError(
                "--maximize-best-checkpoint-metric would keep the model with the worst "
                f"{self.best_checkpoint_metric} as the best. Drop it, or add --eval-bleu "
                "--best-checkpoint-metric bleu."
            )

    @property
    def selects_by_translations(self) -> bool:
        """Whether the best checkpoint is chosen by a score of translations, and not by a loss."""
        return self.higher_is_better or self.selects_by_error_rate

    @property
    def selects_by_error_rate(self) -> bool:
        return self.best_checkpoint_metric in ("wer", "cer")

    @property
    def higher_is_better(self) -> bool:
        return self.best_checkpoint_metric in ("bleu", "chrf")
