"""Options of `mtdist preprocess`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from mtdist.config.common import Encoding, Language
from mtdist.config.options import CommaList, Flag, UserPath, section
from mtdist.errors import ConfigError


@section
class SubwordConfig:
    """Sentencepiece (without it, text is split at spaces)."""

    spm_vocab_size: PositiveInt | None = None
    """Train sentencepiece with this many pieces: one model with --joined-dictionary, or else one
    for each language."""
    spm_model: Annotated[CommaList[UserPath], Field(max_length=2)] | None = None
    """Apply this sentencepiece model, or these two: SOURCE,TARGET."""
    spm_model_type: Literal["unigram", "bpe"] = "unigram"
    """The kind of model to train."""
    spm_character_coverage: Annotated[float, Field(ge=0.98, le=1)] = 1.0
    """The share of the text's characters that get a piece; the rarest others become <unk>. Use
    0.9995 for Chinese or Japanese."""
    spm_sample_lines: Annotated[int, Field(gt=100)] = 1_000_000
    """Train on a random sample of at most this many lines, which bounds memory."""

    def __post_init__(self) -> None:
        if self.spm_vocab_size and self.spm_model:
            raise ConfigError("--spm-vocab-size trains a model and --spm-model gives one: choose.")


@section
class DictionaryConfig:
    """Dictionaries."""

    joined_dictionary: bool = False
    """Use one dictionary for both languages."""
    srcdict: UserPath | None = None
    """Use this source dictionary instead of counting one."""
    tgtdict: UserPath | None = None
    """Use this target dictionary instead of counting one."""
    thresholdsrc: int = 0
    """Source symbols seen fewer times than this become <unk>."""
    thresholdtgt: int = 0
    """Target symbols seen fewer times than this become <unk>."""
    nwordssrc: int = -1
    """The most source symbols to keep, the four special ones included; -1 keeps all."""
    nwordstgt: int = -1
    """The most target symbols to keep, the four special ones included; -1 keeps all."""
    padding_factor: PositiveInt = 8
    """Pad a counted dictionary to a multiple of this size."""

    def __post_init__(self) -> None:
        if self.joined_dictionary and self.srcdict and self.tgtdict:
            raise ConfigError("--joined-dictionary takes --srcdict or --tgtdict, not both.")


@section
class PreprocessConfig:
    """Turn parallel text into a data-bin in fairseq's format."""

    source_lang: Annotated[Language, Flag(aliases=("-s",))]
    """The language to translate from, as it ends the file names."""
    target_lang: Annotated[Language, Flag(aliases=("-t",))]
    """The language to translate into, as it ends the file names."""
    trainpref: UserPath | None = None
    """Training text: PREFIX.LANG for each language, plain or as .gz, .xz or .bz2."""
    validpref: CommaList[UserPath] | None = None
    """Validation text. A comma list gives the splits valid, valid1 and so on."""
    testpref: CommaList[UserPath] | None = None
    """Test text. A comma list gives the splits test, test1 and so on."""
    destdir: UserPath = Path("data-bin")
    """The folder to write."""
    encoding: Encoding = "utf-8"
    """The encoding of the text."""
    workers: PositiveInt = 1
    """Threads that apply sentencepiece."""
    subwords: SubwordConfig
    dictionaries: DictionaryConfig

    def __post_init__(self) -> None:
        if self.source_lang == self.target_lang:
            raise ConfigError(f"--source-lang and --target-lang are both '{self.source_lang}'.")
        if not (self.trainpref or self.validpref or self.testpref):
            raise ConfigError("There is no text. Give --trainpref, --validpref or --testpref.")
        given = [self.dictionaries.srcdict, self.dictionaries.tgtdict]
        if self.subwords.spm_vocab_size and any(given):
            raise ConfigError(
                "A new sentencepiece model would not match a given dictionary. "
                "Pass the dictionary's own model with --spm-model."
            )
        complete = any(given) if self.dictionaries.joined_dictionary else all(given)
        if not (self.trainpref or complete):
            raise ConfigError("Without --trainpref to count from, give --srcdict and --tgtdict.")
