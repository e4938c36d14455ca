"""This module declares the options of `mtdist translate` and of the `Translator` class."""

from pathlib import Path
from typing import Annotated

from mtdist.config.options import Flag, omit, section, vary
from mtdist.config.sections.checkpoints import CheckpointPathConfig
from mtdist.config.sections.data import DataConfig
from mtdist.config.sections.decoding import (
    ENSEMBLE_NOTE,
    DecodingConfig,
    InputConfig,
    SentenceSplitConfig,
)
from mtdist.config.sections.logging import ProgressConfig
from mtdist.config.sections.prompt import PromptConfig
from mtdist.config.value_types import UserPath


@omit("task", required_batch_size_multiple=1)
@section
class TranslatorConfig:
    """These are the options that `Translator` takes as keyword arguments."""

    dictionaries: DataConfig
    decoding: DecodingConfig
    splitting: SentenceSplitConfig
    prompting: PromptConfig

    def __post_init__(self) -> None:
        self.decoding.search.require_all_samples_shown(1)


@vary("path", positional=True, note=ENSEMBLE_NOTE)
@section
class TranslateConfig(CheckpointPathConfig):
    """Translate plain text with a checkpoint, writing one line for each line of input."""

    output: Annotated[UserPath, Flag(aliases=("-o",))] = Path("-")
    """The file to write, in UTF-8. - is standard output."""
    lines: InputConfig
    translator: TranslatorConfig
    progress: ProgressConfig
