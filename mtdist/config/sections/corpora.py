"""These options name corpora of text, and say how they are read, cleaned and mixed."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from mtdist.config.options import PER_NODE, Flag, section
from mtdist.config.sections.data import EncodingConfig, Language
from mtdist.config.sections.prompt import PromptConfig
from mtdist.config.sections.tokenizer import SubwordConfig
from mtdist.config.value_types import CommaList, Count, Text, UserPath, wrap_in_list

_MAX_CORPORA = 1000

Columns = Annotated[CommaList[Text], Field(min_length=2, max_length=2)]


@section
class CorpusEntry:
    """An entry names one corpus. The keys besides `path` override flags for this corpus alone."""

    path: UserPath
    source: Language | None = None
    target: Language | None = None
    weight: Annotated[float, Field(gt=0, le=1000)] = 1.0
    columns: Columns | None = None


def _parse_entries(value: object) -> object:
    """Accept a list, JSON for a list, or a single entry. A path alone stands for an entry."""
    if isinstance(value, str) and re.match(r"""\[\s*[{"]""", value):
        value = json.loads(value)
    items: Any = wrap_in_list(value)
    return [{"path": item} if isinstance(item, str | os.PathLike) else item for item in items]


def _check_language_pair(pair: str) -> str:
    if not re.fullmatch(r"[^-\s/]+-[^-\s/]+", pair):
        raise ValueError("should be two codes with a hyphen between them, as in en-de or en-pt_BR")
    return pair


CorpusEntries = Annotated[
    tuple[CorpusEntry, ...],
    BeforeValidator(_parse_entries),
    Field(min_length=1, max_length=_MAX_CORPORA),
]
LanguagePairs = CommaList[Annotated[Text, AfterValidator(_check_language_pair)]]


@section
class CorpusFormatConfig(EncodingConfig):
    """Text files."""

    columns: Annotated[Columns | None, PER_NODE] = None
    """The source and the target in a table or in JSON, as SOURCE,TARGET. Each is a column's name,
    or its number counted from 1. Default: the columns that are named after the languages, or the
    only two."""


@section
class CacheConfig:
    """Cache."""

    cache_dir: Annotated[UserPath | None, PER_NODE] = None
    """The folder for tokenized text, and for data that is fetched from node0. Default: mtdist in
    XDG_CACHE_HOME, or in ~/.cache."""

    @property
    def folder(self) -> Path:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        return self.cache_dir or Path(home) / "mtdist"


@section
class CorporaConfig:
    """Training from text.

    With text in place of a data-bin, mtdist chooses the options that you leave out. The defaults
    that the other flags show then hold only where the log lists no choice.
    """

    corpora: Annotated[CorpusEntries | None, PER_NODE] = None
    """The training corpora, in place of DATA. In a config file this is a list. Each entry has a
    path, and may have a source, a target, a weight and columns. A corpus of weight 2 is read twice
    in an epoch."""
    valid_file: Annotated[CorpusEntries | None, Flag(per_node=True, repeatable=True)] = None
    """A corpus to validate on. It can be repeated, and the first decides which checkpoint is best.
    Default: pairs that are held out from training."""
    valid_size: Count | None = None
    """Hold out this many pairs of each language pair for validation. Default: none with
    --valid-file, and otherwise 5 to 10% of the pairs, and at most 1000."""
    test_file: Annotated[CorpusEntries | None, Flag(per_node=True, repeatable=True)] = None
    """A corpus on which the best checkpoint is scored when the run ends. It can be repeated."""
    lang_pairs: LanguagePairs | None = None
    """Train one model for these directions, such as en-de,en-fr. Each corpus supplies those that
    it holds."""
    add_languages: CommaList[Text] | None = None
    """Teach a pretrained model these languages of the corpus, for which it has no code. Each gets
    a new tag, where the model uses tags."""
    sampling_temperature: Annotated[float, Field(ge=1, le=1000)] = 1.0
    """Repeat the smaller corpora, so that each corpus is read in proportion to its size to the
    power of 1/X. Each language pair counts as a corpus of its own."""
    noise_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """For each pair, train on this many copies with a URL, a price, an emoji or another case on
    both sides. They teach the model to carry those over."""
    no_cleaning: bool = False
    """Keep duplicates, untranslated copies, overlong lines and pairs of very unequal lengths."""
    no_alignment_check: bool = False
    """Use a corpus even if its sides seem to be swapped, or shifted against each other."""
    prompting: PromptConfig
    format: CorpusFormatConfig
    subwords: SubwordConfig
    cache: CacheConfig


@section
class PreparationConfig:
    """These fields record how a run from text was prepared. They are unset for a data-bin."""

    given_options: Annotated[tuple[str, ...] | None, Flag(per_node=True, hidden=True)] = None
    """The names of the options that the user has set."""
    choices: Annotated[dict[str, Any] | None, Flag(per_node=True, hidden=True)] = None
    """The values that node0 has chosen for other options. Checkpoints store them."""
    prepared_folders: Annotated[tuple[Path, ...] | None, Flag(per_node=True, hidden=True)] = None
    """The folders in this node's cache that hold the token ids, the manifest and any clips."""
