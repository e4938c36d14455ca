"""This module refuses the options that do not suit the model which a run from text starts from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mtdist.audio.clips import CLIP_POSITIONS
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values, collect_options, find_non_defaults, to_flag
from mtdist.config.sections.model import LORA_NEEDS_PRETRAINED, ModelConfig
from mtdist.config.sections.validation import ERROR_RATE_NEEDS_SPEECH
from mtdist.data.prepared.preparer import list_wanted_pairs
from mtdist.errors import ConfigError
from mtdist.model.pretrained.spec import PretrainedSpec, require_library
from mtdist.text.pretrained.families.family import Family
from mtdist.text.pretrained.tokenizer import SPEECH_NEEDS_WHISPER, PretrainedTokenizer
from mtdist.text.tokenizer import SIDES, LanguagePair, Tokenizer
from mtdist.training.from_text.node_config import get_given_options


@dataclass(frozen=True)
class StartingModel:
    """A run that resumes or fine-tunes takes these facts from a checkpoint."""

    path: Path
    model: Values
    pretrained: PretrainedSpec | None
    is_new_run: bool
    """Whether --finetune-from-model names it, so that a pretrained model may gain tokens."""
    options: Values
    """The options of the checkpoint's run if this run continues it, and otherwise empty."""
    language_pairs: list[LanguagePair]
    tokenizer_files: dict[str, bytes]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_files(self.language_pairs, self.tokenizer_files, self.path)


def require_suitable_model(config: TrainConfig, start: StartingModel | None) -> None:
    """Raise a ConfigError if the options ask for what the model cannot do. No corpus is read."""
    directions = [pair for entry in config.corpora for pair in list_wanted_pairs(config, entry)]
    is_speech, given = any(pair.is_speech for pair in directions), get_given_options(config)
    if is_speech:
        _require_options_for_clips(given)
    elif config.validation.selects_by_error_rate:
        raise ConfigError(ERROR_RATE_NEEDS_SPEECH)
    if start and start.pretrained and isinstance(start.tokenizer, PretrainedTokenizer):
        for languages in directions:
            start.tokenizer.require_same_medium(languages)
        _require_applicable_options(start.pretrained, start.tokenizer.family, given)
        _require_same_prompt(config, start)
    elif config.text.add_languages:
        raise ConfigError("--add-languages is for a pretrained model. Others need no such flag.")
    elif start or not config.restore.finetune_from_model:  # or another node may have the model
        if config.model.lora_rank:
            raise ConfigError(LORA_NEEDS_PRETRAINED)
        if is_speech:
            raise ConfigError(SPEECH_NEEDS_WHISPER)
        if flags := find_non_defaults(config.text.prompting):
            raise ConfigError(f"{to_flag(min(flags))} is for a pretrained model. Drop the flag.")


def _require_options_for_clips(given: Values) -> None:
    if given.get("noise_share"):
        raise ConfigError("--noise-share changes the text of sources, and speech has none.")
    for name in ("max_tokens", "max_source_positions"):
        if (given.get(name) or CLIP_POSITIONS) < CLIP_POSITIONS:
            raise ConfigError(
                f"{to_flag(name)} must be at least {CLIP_POSITIONS}, since each clip counts as "
                "that many tokens. --batch-size counts clips."
            )


def _require_same_prompt(config: TrainConfig, start: StartingModel) -> None:
    is_changed = start.tokenizer.with_prompt(config.text.prompting) is not start.tokenizer
    if is_changed and not start.is_new_run:
        raise ConfigError(
            f"{start.path} is trained with another --prompt or --spoken-lang. Drop the flag, or "
            "start from it with --finetune-from-model and another --save-dir."
        )


def _require_applicable_options(spec: PretrainedSpec, family: Family, given: Values) -> None:
    """Refuse the flags that would change a pretrained model's shape or its tokenizer."""
    fixed = {*collect_options(ModelConfig), "spm_model"} - set(spec.list_options())
    if wrong := sorted(fixed & given.keys()):
        raise ConfigError(f"{to_flag(wrong[0])} does not apply to {spec.name}. Drop the flag.")
    for side, limit in zip(SIDES, family.count_max_positions(spec.config) or (), strict=False):
        if given.get(name := f"max_{side}_positions", 0) > limit:
            raise ConfigError(f"{to_flag(name)} is at most {limit} for {spec.name}.")
    if given.get("lora_rank"):
        require_library("peft")
