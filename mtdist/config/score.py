"""Options of `mtdist score`, and those that it shares with `mtdist generate`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from mtdist.config.common import Encoding, Language
from mtdist.config.options import Flag, UserPath, section
from mtdist.errors import ConfigError


@section
class SacrebleuConfig:
    """sacreBLEU."""

    sacrebleu_tokenizer: (
        Literal["13a", "intl", "zh", "ja-mecab", "ko-mecab", "char", "none"] | None
    ) = None
    """13a, intl, zh, ja-mecab, ko-mecab, char or none. Default: what sacrebleu picks for the
    target language."""


@section
class ScoreConfig:
    """Score translations against references, line by line, with BLEU."""

    sys: Annotated[UserPath, Flag(aliases=("-s",))] = Path("-")
    """The translations; - is standard input."""
    ref: Annotated[UserPath, Flag(aliases=("-r",))]
    """The references."""
    order: Annotated[int, Field(ge=1, le=9), Flag(aliases=("-o",))] = 4
    """The longest n-grams that count."""
    ignore_case: bool = False
    """Compare the text in lower case."""
    sacrebleu: bool = False
    """Score plain text with sacreBLEU. Otherwise tokens are what stands between spaces."""
    sentence_bleu: bool = False
    """Score each line by itself, with 1 added to the counts of all n-grams but single tokens."""
    target_lang: Annotated[Language | None, Flag(aliases=("-t",))] = None
    """The language of the text, by which --sacrebleu picks its tokeniser."""
    encoding: Encoding = "utf-8"
    """The encoding of both files."""
    tokenization: SacrebleuConfig

    def __post_init__(self) -> None:
        if self.sacrebleu and (self.sentence_bleu or self.order != 4):
            raise ConfigError("--sacrebleu goes with neither --sentence-bleu nor --order.")
        if not self.sacrebleu and (self.target_lang or self.tokenization.sacrebleu_tokenizer):
            raise ConfigError("--target-lang and --sacrebleu-tokenizer need --sacrebleu.")
        if self.sys == self.ref == Path("-"):
            raise ConfigError("Only one of --sys and --ref can be standard input.")
