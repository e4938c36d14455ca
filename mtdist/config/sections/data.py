"""These options name the data and its languages, and limit the size of batches."""

import codecs
from dataclasses import field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from mtdist.config.options import PER_NODE, Flag, section, vary
from mtdist.config.value_types import CommaList, Text, UserPath
from mtdist.errors import ConfigError

TRAINING_TOKENS = 4096


def _check_language_code(code: str) -> str:
    if "/" in code or code != code.strip():
        raise ValueError("should be a language code as it stands in the file names, such as en")
    return code


def _normalize_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("is not a known encoding; try utf-8, latin-1 or cp1252") from None
    return codecs.lookup(name).name


Language = Annotated[Text, AfterValidator(_check_language_code)]


@section
class LanguagesConfig:
    """Data."""

    source_lang: Annotated[Language | None, Flag(aliases=("-s",), per_node=True)] = None
    """The code of the language to translate from, such as en. It can be left out if the checkpoint
    or the data-bin's file names show it."""
    target_lang: Annotated[Language | None, Flag(aliases=("-t",), per_node=True)] = None
    """The code of the language to translate into. It can be left out in the same cases."""


@section
class DataConfig(LanguagesConfig):
    """Data."""

    data: Annotated[UserPath | None, PER_NODE] = None
    """The data-bin, which is the folder that preprocess wrote. It is DATA in a usage line. Commands
    that read no split need it only for a fairseq checkpoint that has no dict.LANG.txt files beside
    it. With DIR1:DIR2, each epoch trains on the next folder in turn, and all other splits come from
    DIR1."""
    task: Literal["translation"] = "translation"
    """Accepted so that fairseq's command lines work."""


@vary("data", positional=True)
@section
class DataBinConfig(DataConfig):
    """These are the data options of a command that reads splits, and so requires a data-bin."""

    data: UserPath = field()

    @property
    def shards(self) -> list[Path]:
        """The folders that `data` lists, with colons between them."""
        if self.data.is_dir():  # a folder's own name may hold a colon
            return [self.data]
        folders = [Path(part).expanduser() for part in str(self.data).split(":") if part]
        return folders or [self.data]


@section
class EncodingConfig:
    """Text files."""

    encoding: Annotated[str, AfterValidator(_normalize_encoding), PER_NODE] = "utf-8"
    """The character encoding of the text that the command reads."""


@section
class BatchLimitsConfig:
    """Batch size."""

    max_tokens: PositiveInt | None = None
    """The most tokens in a batch, counted as the number of sentences times the length of the
    longest one. In training this limits each micro-batch. Default: no limit if --batch-size is
    given, or else 4096 in training and validation, and 12000 in decoding."""
    batch_size: Annotated[PositiveInt | None, Flag(aliases=("--max-sentences",))] = None
    """The most sentences in a batch. In training this limits each micro-batch, not the update."""
    required_batch_size_multiple: PositiveInt = 8
    """Round the number of sentences in a batch down to a multiple of this, unless it has fewer."""


@section
class BatchConfig(BatchLimitsConfig):
    """Training data and gradient accumulation."""

    train_subset: Text = "train"
    """The split to train on. Numbered splits, such as train1 and train2, are included."""
    upsample_primary: Annotated[int, Field(ge=1, le=1000)] = 1
    """Repeat the split that --train-subset names, but not its numbered splits, N times in each
    epoch. N may be at most 1000."""
    update_freq: CommaList[PositiveInt] = (1,)
    """Accumulate gradients over N micro-batches on each rank before each update. A comma list gives
    one value for each epoch, and its last value holds from then on."""
    micro_batches_per_update: Annotated[int, Field(gt=0, le=2**20)] | None = None
    """The number of micro-batches in an update, on all ranks together, in place of --update-freq.
    With it, the updates do not depend on the world size."""

    def __post_init__(self) -> None:
        if self.micro_batches_per_update and self.update_freq != (1,):
            raise ConfigError("Give --update-freq or --micro-batches-per-update, not both.")
