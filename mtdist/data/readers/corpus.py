"""This module defines a corpus of text, whatever format it is stored in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mtdist.text.tokenizer import LanguagePair

Row = tuple[int, str, str]
"""A row is the number by which a user finds a pair in its file, the source and the target.

Both sides have been through `clean_sentence`. A missing side is empty.
"""
ReadRows = Callable[[], Iterator[Row]]

HEAD_ROWS = 200
"""A reader looks at this many rows to learn how a file is laid out."""


@dataclass(frozen=True)
class TextCorpus:
    """A text corpus holds the pairs of one direction. It reads nothing until it is asked to."""

    path: Path
    """The file or the prefix, as the user named it."""
    name: str
    """The file's name without its suffixes, for logs and plots."""
    languages: LanguagePair
    files: tuple[Path, ...]
    """The files that are read, which are regular files and so can be read twice."""
    settings: str
    """Everything besides the files' bytes that decides the rows, such as the format."""
    read_rows: ReadRows


@dataclass(frozen=True)
class Request:
    """A request says what to read from one file. A reader returns a `ReadRows` by direction."""

    path: Path
    wanted: tuple[LanguagePair, ...]
    columns: tuple[str, ...] | None
    encoding: str
