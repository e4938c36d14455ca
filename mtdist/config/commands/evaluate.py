"""This module declares the options of `mtdist evaluate` and of the `evaluate` function."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from mtdist.config.commands.translate import TranslatorConfig
from mtdist.config.options import Flag, section
from mtdist.config.sections.corpora import CorpusEntries, CorpusFormatConfig, LanguagePairs
from mtdist.config.sections.logging import ProgressConfig
from mtdist.config.sections.scoring import SacrebleuConfig
from mtdist.config.value_types import UserPath, wrap_in_list
from mtdist.errors import ConfigError


@section
class EvaluationConfig:
    """Test sets."""

    test_file: Annotated[CorpusEntries, Flag(repeatable=True)]
    """A corpus to score on, in any form that train reads. It can be repeated. Each of its
    directions is a test set, of at most 100,000 rows."""
    train_file: Annotated[CorpusEntries | None, Flag(repeatable=True)] = None
    """A corpus that the systems were trained on. It can be repeated. The test lines whose source
    is not in it are also scored by themselves."""
    lang_pairs: LanguagePairs | None = None
    """Score these directions, such as en-de,en-fr. Default: what -s and -t name, or else each
    direction of the models that a test corpus holds."""
    no_alignment_check: bool = False
    """Score on a test set even if its sides seem to be swapped, or shifted against each other."""
    save_translations: UserPath | None = None
    """Write each model's translations of each test set to a file in this folder."""
    format: CorpusFormatConfig
    tokenization: SacrebleuConfig
    translator: TranslatorConfig

    def __post_init__(self) -> None:
        languages = self.translator.dictionaries
        if self.lang_pairs and (languages.source_lang or languages.target_lang):
            raise ConfigError("Give --lang-pairs, or -s and -t, but not both.")


@section
class EvaluateConfig:
    """Compare models or files of translations by BLEU and chrF++, with a test of significance."""

    systems: Annotated[
        tuple[UserPath, ...],
        BeforeValidator(wrap_in_list),
        Field(min_length=1),
        Flag(positional=True, several=True),
    ]
    """What to score. Each is a checkpoint, an ensemble as A:B, or a file of translations with one
    line for each row of all test sets, in their order. The others are compared with the first."""
    json: bool = False
    """Print one JSON document instead of the tables."""
    evaluation: EvaluationConfig
    progress: ProgressConfig
