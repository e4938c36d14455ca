"""Options of `mtdist generate` and `mtdist translate`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from mtdist.config.common import BPE_MARK, DataBinConfig, DeviceConfig, Encoding, SubwordMark
from mtdist.config.options import Flag, Text, UserPath, section
from mtdist.errors import ConfigError


@section
class SearchConfig:
    """Beam search."""

    beam: PositiveInt = 5
    """Hypotheses kept for each sentence."""
    lenpen: Annotated[float, Field(ge=-20, le=20)] = 1.0
    """Scores are divided by the length to this power: above 1 favours longer output."""
    unkpen: float = 0.0
    """Subtracted from the log probability of <unk>."""
    max_len_a: NonNegativeFloat = 0.0
    """Output has at most a * source length + b tokens: this is a."""
    max_len_b: NonNegativeInt = 200
    """Output has at most a * source length + b tokens: this is b."""
    min_len: NonNegativeInt = 1
    """Output has at least this many tokens."""

    def __post_init__(self) -> None:
        if self.max_len_a == 0 and self.min_len > self.max_len_b:
            raise ConfigError(f"--min-len {self.min_len} is above --max-len-b {self.max_len_b}.")


@section
class DecodingConfig:
    """Decoding."""

    max_tokens: PositiveInt = 12000
    """The most source tokens in a batch, padding included."""
    batch_size: Annotated[PositiveInt | None, Flag(aliases=("--max-sentences",))] = None
    """The most sentences in a batch."""
    remove_bpe: Annotated[SubwordMark, Flag(aliases=("--post-process",), bare=BPE_MARK)] = None
    """Join subwords: 'sentencepiece', or the continuation mark ('@@ ' if bare). Not needed for
    text that mtdist split itself, except in generate's H lines."""
    search: SearchConfig
    device: DeviceConfig


@section
class GenerateConfig:
    """Translate a split of a data-bin, print fairseq's S/T/H/D/P lines, and score them."""

    path: UserPath
    """The checkpoint."""
    gen_subset: Text = "test"
    """The split to translate."""
    nbest: PositiveInt = 1
    """Hypotheses to print for each sentence."""
    scoring: Annotated[Literal["sacrebleu"], Flag(shorthands=("sacrebleu",))] = "sacrebleu"
    """The metric."""
    quiet: bool = False
    """Print only the score."""
    data_bin: DataBinConfig
    decoding: DecodingConfig

    def __post_init__(self) -> None:
        if self.nbest > self.decoding.search.beam:
            raise ConfigError(f"--nbest {self.nbest} needs a --beam of at least that size.")


@section
class TranslateConfig:
    """Translate plain text with a checkpoint: one line out for each line in."""

    path: Annotated[UserPath, Flag(positional=True)]
    """The checkpoint. Usually given as the first argument."""
    input: Annotated[UserPath, Flag(aliases=("-i",))] = Path("-")
    """The text to translate; - is standard input."""
    output: Annotated[UserPath, Flag(aliases=("-o",))] = Path("-")
    """The file to write, in UTF-8; - is standard output."""
    encoding: Encoding = "utf-8"
    """The encoding of the input."""
    buffer_size: PositiveInt | None = None
    """Lines to read before translating them. Default: 1 from a terminal, or else 2000."""
    decoding: DecodingConfig
