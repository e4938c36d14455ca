"""These options control how a trained model is loaded and how it translates."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from mtdist.config.options import Flag, section, vary
from mtdist.config.sections.checkpoints import CheckpointPathConfig
from mtdist.config.sections.data import BatchLimitsConfig, EncodingConfig
from mtdist.config.sections.device import DeviceConfig
from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.config.value_types import MAX_COUNT, Count, PositiveCount, UserPath
from mtdist.errors import ConfigError

DECODING_TOKENS = 12000
ENSEMBLE_NOTE = "Several checkpoints, as A:B, decode as an ensemble."

_MAX_BEAM = 10_000


@section
class SearchConfig:
    """Search."""

    beam: Annotated[int, Field(ge=1, le=_MAX_BEAM)] = 5
    """The beam size: how many hypotheses (candidate translations) are kept for each sentence, at
    most 10,000."""
    lenpen: Annotated[float, Field(ge=-20, le=20)] = 1.0
    """The length penalty. A hypothesis's score is divided by its length to this power, so larger
    values favour longer output."""
    unnormalized: bool = False
    """Do not divide scores by the length."""
    unkpen: Annotated[float, Field(ge=-1e12, le=1e12)] = 0.0
    """Subtract this from the log probability of <unk>."""
    max_len_a: Annotated[float, Field(ge=0, le=MAX_COUNT)] = 0.0
    """The factor a in the limit on output length, which is a * source length + b tokens."""
    max_len_b: Count = 200
    """The constant b in the limit on output length, which is a * source length + b tokens."""
    min_len: Count = 1
    """The fewest tokens in the output."""
    no_repeat_ngram_size: Count = 0
    """Forbid a hypothesis to repeat any n-gram of this many tokens. 0 allows all repeats."""
    temperature: Annotated[
        float, Field(gt=0, le=1e12), Flag(aliases=("--sampling-temperature",))
    ] = 1.0
    """Divide the logits by this. Values above 1 flatten the distribution."""
    sampling: bool = False
    """Draw --beam independent samples instead of running beam search."""
    sampling_topk: int = -1
    """Sample only from this many of the likeliest tokens. -1 samples from all."""
    sampling_topp: Annotated[float, Field(le=1)] = -1.0
    """Sample only from the likeliest tokens whose probabilities add up to this (nucleus sampling).
    It overrides --sampling-topk. -1 samples from all."""

    def __post_init__(self) -> None:
        if self.max_len_a == 0 and self.min_len > self.max_len_b:
            raise ConfigError(f"--min-len {self.min_len} is above --max-len-b {self.max_len_b}.")
        if not self.sampling and (self.sampling_topk > 0 or self.sampling_topp > 0):
            raise ConfigError("--sampling-topk and --sampling-topp need --sampling.")

    def require_all_samples_shown(self, shown: int) -> None:
        """Refuse to show only the best `shown` of more samples, which would bias them."""
        if self.sampling and shown != self.beam:
            raise ConfigError(
                f"--sampling would show only the best {shown} of {self.beam} samples, which "
                f"biases them. Pass --beam {shown}."
            )


@section
class DecodingConfig(BatchLimitsConfig):
    """Search."""

    search: SearchConfig
    max_source_positions: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a source sentence, if that should be fewer than the model allows."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1
    """The random seed for --sampling."""
    tokenizer: TokenizerConfig
    device: DeviceConfig

    def __post_init__(self) -> None:
        # Decoding follows fairseq, where --bpe and its file come together. Export can infer either.
        if self.tokenizer.bpe == "sentencepiece" and not self.tokenizer.spm_model:
            raise ConfigError("--bpe sentencepiece needs --sentencepiece-model.")
        if self.tokenizer.bpe_codes and not self.tokenizer.bpe:
            raise ConfigError("--bpe-codes needs --bpe subword_nmt or fastbpe.")


@section
class SentenceSplitConfig:
    """Sentence splitting."""

    no_sentence_split: bool = False
    """Give the model each line whole. By default, a line of raw text is translated sentence by
    sentence, and a sentence that is too long for the model is translated in parts."""


@section
class InputConfig(EncodingConfig):
    """Input."""

    input: Annotated[UserPath, Flag(aliases=("-i",))] = Path("-")
    """The file to translate, line by line. - is standard input."""
    buffer_size: Count | None = None
    """The most lines to read and translate together. If the input pauses, the lines read so far
    are translated. Default: 1 in interactive; in translate, it grows from 125 to 2000."""


@vary("path", note=ENSEMBLE_NOTE)
@section
class LabelledOutputConfig(CheckpointPathConfig):
    """Labelled output."""

    nbest: PositiveCount = 1
    """Print this many hypotheses for each sentence."""
    skip_invalid_size_inputs_valid_test: bool = False
    """Leave out sentences that are too long for the model."""
    decoding: DecodingConfig

    def __post_init__(self) -> None:
        if self.nbest > self.decoding.search.beam:
            raise ConfigError(f"--nbest {self.nbest} needs a --beam of at least that size.")
        self.decoding.search.require_all_samples_shown(self.nbest)
