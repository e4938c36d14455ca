"""These options say how raw text is split into a model's tokens, and how they are joined again."""

import os
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from mtdist.config.options import PER_NODE, Flag, section, vary
from mtdist.config.value_types import CommaList, Text, UserPath
from mtdist.errors import ConfigError

BPE_MARK = "@@ "

_MAX_PIECES = 1_000_000


def _parse_subword_mark(value: object) -> object:
    """Read `true` in a config file as the flag without a value, and `false` as no flag."""
    words = {"true": BPE_MARK, "yes": BPE_MARK, "false": None, "no": None, "none": None}
    return words.get(str(value).lower(), value)


def _keep_existing_file_whole(value: object) -> object:
    """Keep a file whose own name holds a comma from being read as a list."""
    is_file = isinstance(value, str) and os.path.isfile(os.path.expanduser(value))  # noqa: PTH111, PTH113
    return [value] if is_file else value


SubwordMark = Annotated[Text | None, BeforeValidator(_parse_subword_mark)]
OneOrTwoFiles = Annotated[
    CommaList[UserPath], Field(max_length=2), BeforeValidator(_keep_existing_file_whole)
]


@section
class SpmModelConfig:
    """Tokenizer."""

    spm_model: Annotated[OneOrTwoFiles | None, PER_NODE] = None
    """Split text with this sentencepiece model, or with one for each language: SOURCE,TARGET."""


@vary("spm_model", aliases=("--sentencepiece-model", "--sentencepiece-vocab"))
@section
class TokenizerConfig(SpmModelConfig):
    """Tokenizer.

    These flags describe text that another tool tokenized. A model needs none of them if
    preprocess split its text with sentencepiece.
    """

    bpe_codes: OneOrTwoFiles | None = None
    """Split text with this codes file of subword-nmt or fastBPE, or with one for each language:
    SOURCE,TARGET."""
    bpe: Literal["sentencepiece", "subword_nmt", "fastbpe"] | None = None
    """The tool that split the training text into subwords. --spm-model implies sentencepiece,
    and --bpe-codes goes with subword_nmt or fastbpe."""
    bpe_separator: Text = BPE_MARK.strip()
    """With --bpe-codes: the mark at the end of a subword that the next subword continues."""
    tokenizer: Literal["moses", "space"] | None = None
    """The tool that split the training text into words, before any subwords. moses tokenizes the
    input and detokenizes the output. space, the default, changes nothing."""
    moses_no_dash_splits: bool = False
    """With --tokenizer moses: keep hyphenated words whole, instead of splitting them at @-@."""
    moses_no_escape: bool = False
    """With --tokenizer moses: keep quotes and ampersands, instead of writing &quot; and &amp;."""
    remove_bpe: Annotated[SubwordMark, Flag(aliases=("--post-process",), bare=BPE_MARK)] = None
    """Join the subwords in the output. Give 'sentencepiece', or the mark that continues a word;
    the flag alone means '@@ '. If preprocess or --bpe split the text, the output is joined anyway,
    and this flag also joins the H lines of generate and interactive."""

    def __post_init__(self) -> None:
        if self.spm_model and self.bpe_codes:
            raise ConfigError("Give --spm-model or --bpe-codes, not both.")
        if self.bpe == "sentencepiece" and self.bpe_codes:
            raise ConfigError("--bpe sentencepiece takes --spm-model, not --bpe-codes.")
        if self.bpe in ("subword_nmt", "fastbpe") and not self.bpe_codes:
            raise ConfigError(f"--bpe {self.bpe} needs --bpe-codes.")
        if self.bpe_separator != BPE_MARK.strip() and not self.bpe_codes:
            raise ConfigError("--bpe-separator needs --bpe subword_nmt or fastbpe.")
        if (self.moses_no_dash_splits or self.moses_no_escape) and not self.uses_moses:
            raise ConfigError("The --moses-* flags need --tokenizer moses.")
        if self.spm_model:
            object.__setattr__(self, "bpe", "sentencepiece")

    @property
    def uses_moses(self) -> bool:
        return self.tokenizer == "moses"


@vary("spm_model", note="A checkpoint may be given, and supplies its own model.")
@section
class SubwordConfig(SpmModelConfig):
    """Training a sentencepiece model.

    Without --spm-vocab-size or --spm-model, text is split at spaces.
    """

    spm_vocab_size: Annotated[int, Field(gt=0, le=_MAX_PIECES)] | None = None
    """Train a sentencepiece model with this many pieces, at most 1,000,000. Each language gets its
    own model, unless --joined-dictionary is given."""
    spm_model_type: Literal["unigram", "bpe"] = "unigram"
    """The algorithm of the sentencepiece model."""
    spm_character_coverage: Annotated[float, Field(ge=0.98, le=1)] = 1.0
    """The share of the text that the model's characters must cover. The rarest characters beyond
    it become <unk>. Use 0.9995 for Chinese or Japanese."""
    spm_sample_lines: Annotated[int, Field(gt=100)] = 1_000_000
    """Train the model on a random sample of at most this many lines, which limits memory use."""

    def __post_init__(self) -> None:
        if self.spm_vocab_size and self.spm_model:
            raise ConfigError("--spm-vocab-size trains a model and --spm-model gives one: choose.")
