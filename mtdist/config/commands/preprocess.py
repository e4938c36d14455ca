"""This module declares the options of `mtdist preprocess`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from mtdist.config.options import section, to_flag, vary
from mtdist.config.sections.corpora import CorpusFormatConfig
from mtdist.config.sections.data import LanguagesConfig
from mtdist.config.sections.logging import ProgressConfig
from mtdist.config.sections.tokenizer import SubwordConfig
from mtdist.config.value_types import CommaList, UserPath
from mtdist.errors import ConfigError

SOURCE, TARGET = 0, 1

_MAX_PADDING_FACTOR = 65_536


def _refuse_other_formats(name: object) -> object:
    if name in ("raw", "fasta", "huffman"):
        raise ValueError("this format of fairseq's is not supported; use mmap, lazy or cached")
    return name


_BinaryFormat = Annotated[Literal["mmap", "lazy", "cached"], BeforeValidator(_refuse_other_formats)]
# An unset shell variable, as in `--testpref "$TEST"`, gives an empty value.
_EMPTY_IS_UNSET = BeforeValidator(lambda value: value or None)


@section
class DictionaryConfig:
    """Dictionaries."""

    joined_dictionary: bool = False
    """Use one dictionary for both languages."""
    srcdict: UserPath | None = None
    """Use this source dictionary instead of building one from the text. A checkpoint may be given,
    and supplies its dictionary and its sentencepiece model."""
    tgtdict: UserPath | None = None
    """Like --srcdict, for the target dictionary."""
    thresholdsrc: int = 0
    """Source tokens that occur fewer times than this become <unk>."""
    thresholdtgt: int = 0
    """Target tokens that occur fewer times than this become <unk>."""
    nwordssrc: int = -1
    """The most entries in the source dictionary, including the four special tokens. -1 keeps
    all."""
    nwordstgt: int = -1
    """The most entries in the target dictionary, including the four special tokens. -1 keeps
    all."""
    padding_factor: Annotated[int, Field(ge=0, le=_MAX_PADDING_FACTOR)] = 8
    """Pad the size of a new dictionary to a multiple of this, which may be at most 65,536."""

    def __post_init__(self) -> None:
        if self.joined_dictionary and all(self.given) and self.srcdict != self.tgtdict:
            raise ConfigError("--joined-dictionary takes --srcdict or --tgtdict, not both.")

    @property
    def given(self) -> tuple[Path | None, Path | None]:
        """The source and target dictionaries that the flags name."""
        return self.srcdict, self.tgtdict

    def get_given_path(self, side: int) -> Path | None:
        """Return the given dictionary that serves `side`, which is `SOURCE` or `TARGET`."""
        return (self.srcdict or self.tgtdict) if self.joined_dictionary else self.given[side]


@vary(
    "source_lang",
    note="Here it is required, and ends the names of the text files. With --only-source it is "
    "optional, and without it each prefix is a whole file name.",
)
@vary("target_lang", note="Here it is required, except with --only-source.")
@section
class PreprocessConfig(CorpusFormatConfig, LanguagesConfig):
    """Turn text into a data-bin in fairseq's format."""

    trainpref: Annotated[UserPath | None, _EMPTY_IS_UNSET] = None
    """The prefix of the training text. Each language is read from PREFIX.LANG, which may also end
    in .gz, .xz, .bz2 or .zst. A TSV, CSV, Excel, JSONL, Parquet or TMX file may stand for any
    prefix."""
    validpref: Annotated[CommaList[UserPath] | None, _EMPTY_IS_UNSET] = None
    """The prefix of the validation text. A comma list gives the splits valid, valid1 and so on."""
    testpref: Annotated[CommaList[UserPath] | None, _EMPTY_IS_UNSET] = None
    """The prefix of the test text. A comma list gives the splits test, test1 and so on."""
    destdir: UserPath = Path("data-bin")
    """The data-bin folder to write."""
    workers: PositiveInt = 1
    """The number of processes that tokenize the text, at most one for each core. The output does
    not depend on it."""
    only_source: bool = False
    """Process only the source language, for example for text that will be back-translated."""
    dict_only: bool = False
    """Write only the dictionaries."""
    dataset_impl: _BinaryFormat = "mmap"
    """The binary format to write: mmap, or fairseq's older format, which is named both lazy and
    cached."""
    subwords: SubwordConfig
    dictionaries: DictionaryConfig
    progress: ProgressConfig

    def __post_init__(self) -> None:
        if not self.only_source:
            for name in ("source_lang", "target_lang"):
                if not getattr(self, name):
                    raise ConfigError(f"{to_flag(name)} is required, except with --only-source.")
            if self.source_lang == self.target_lang:
                raise ConfigError(f"--source-lang and --target-lang are both '{self.source_lang}'.")
        if not (self.prefixes or self.dict_only):
            raise ConfigError("There is no text. Give --trainpref, --validpref or --testpref.")
        if self.subwords.spm_vocab_size and any(self.dictionaries.given):
            raise ConfigError(
                "A new sentencepiece model would not match a given dictionary. "
                "Drop --spm-vocab-size. The dictionary's own model is used if it lies beside the "
                "dictionary; otherwise give it with --spm-model."
            )
        if not self.trainpref and any(map(self._is_counted, self.sides)):
            flags = "--srcdict" if self.only_source else "--srcdict and --tgtdict"
            raise ConfigError(f"Without --trainpref to count from, give {flags}.")

    @property
    def languages(self) -> tuple[str | None, str | None]:
        return self.source_lang, self.target_lang

    @property
    def sides(self) -> tuple[int, ...]:
        """The sides whose text is read and written."""
        return (SOURCE,) if self.only_source else (SOURCE, TARGET)

    @property
    def counted_sides(self) -> list[int]:
        """The sides whose text is counted to build a dictionary.

        As in fairseq, a joined dictionary counts the target text even with --only-source.
        """
        sides = (SOURCE, TARGET) if self.dictionaries.joined_dictionary else self.sides
        return [side for side in sides if self._is_counted(side)]

    @property
    def prefixes(self) -> dict[str, Path]:
        """The prefix of the text files of each split to write, by split."""
        prefixes = {"train": self.trainpref} if self.trainpref else {}
        for name, listed in (("valid", self.validpref), ("test", self.testpref)):
            prefixes |= {f"{name}{i or ''}": prefix for i, prefix in enumerate(listed or ())}
        return {} if self.dict_only else prefixes

    def describe_unused_flags(self) -> list[str]:
        """Return a note on each flag that has no effect because of another. fairseq is silent."""
        options, notes = self.dictionaries, []
        joined = options.joined_dictionary
        for stem in ("threshold", "nwords"):
            source, target = (max(0, getattr(options, stem + side)) for side in ("src", "tgt"))
            if source and not self._is_counted(SOURCE):
                notes.append(f"--{stem}src has no effect on a given dictionary.")
            if target and not self._is_counted(TARGET):
                notes.append(f"--{stem}tgt has no effect on a given dictionary.")
            elif target and joined and target != source:
                notes.append(f"--{stem}tgt has no effect: a joined dictionary follows --{stem}src.")
            elif target and not joined and self.only_source:
                notes.append(f"--{stem}tgt has no effect with --only-source.")
        if self.only_source and options.tgtdict and not joined:
            notes.append("--tgtdict has no effect with --only-source.")
        return notes

    def _is_counted(self, side: int) -> bool:
        return not self.dictionaries.get_given_path(side)
