"""This module cuts users' text into lines, by rules that keep a corpus's two sides aligned."""

import logging
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mtdist.errors import DataError
from mtdist.text.stream import LineError, read_text

logger = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 2**20
SEPARATORS = "\t\n\r\x0b\x0c\x1c\x1d\x1e\x1f\x85\u2028\u2029"
"""Other tools end a line or a column at these characters. In a sentence, each becomes a space."""

_MAX_STRAY_CRS = 4  # If a file's only line has more carriage returns, they are its line ends.
_SEPARATOR = re.compile(f"[\0{SEPARATORS}]")
# A byte order mark starts a line wherever two files were joined with `cat`.
_BOM = "\ufeff"
_BOMS_AT_LINE_START = re.compile(f"^{_BOM}+", re.MULTILINE)
_TOO_LONG = re.compile(rf"^.{{{MAX_LINE_CHARACTERS}}}(?!\r?$)", re.MULTILINE)


class LineCount(NamedTuple):
    """A file has `total` lines, of which the last `blank_at_end` are blank."""

    total: int
    blank_at_end: int


def read_sentences(path: Path, encoding: str = "utf-8", activity: str = "") -> Iterator[str]:
    """Yield one sentence for each line of a file, whatever stray separators the line holds."""
    return map(clean_sentence, read_lines(path, encoding, activity))


def clean_sentence(line: str) -> str:
    """Return a line with spaces for its separators, and no space or byte order mark around it."""
    if line.isprintable():  # as most lines are, and this is twice as fast as the search
        return line.strip()
    return _SEPARATOR.sub(" ", line.lstrip(_BOM)).strip()


def split_into_words(block: str, line_end: str) -> list[str]:
    """Return the words of a block's cleaned lines in one list, with `line_end` after each line."""
    if _BOM in block:
        block = _BOMS_AT_LINE_START.sub("", block)
    # Every separator but NUL is white space already.
    return block.replace("\0", " ").replace("\n", f" {line_end} ").split()


def split_into_lines(block: str) -> list[str]:
    """Return the lines of a block from `read_blocks`, without their line ends."""
    return [line.rstrip("\r") for line in block.split("\n")[:-1]]


def read_lines(path: Path, encoding: str | None = None, activity: str = "") -> Iterator[str]:
    """Yield a file's lines without their line ends.

    `encoding` is --encoding's value, or None for a file that is always UTF-8. An `activity`
    names a progress bar.
    """
    for block in read_blocks(path, encoding, activity):
        yield from split_into_lines(block)


def read_blocks(path: Path, encoding: str | None = None, activity: str = "") -> Iterator[str]:
    """Yield a file's text in blocks of whole lines, with LF as every line's end."""
    lines = 0
    try:
        for block in _split_at_line_ends(read_text(path, encoding, activity)):
            lines += block.count("\n")
            yield block
    except LineError as error:
        raise DataError(f"{path}, line {lines + 1}: {error}") from None


def count_lines(sentences: Iterable[str]) -> LineCount:
    """Count the sentences, and the blank ones at their end."""
    total = last_with_text = 0
    for total, sentence in enumerate(sentences, start=1):
        if sentence:
            last_with_text = total
    return LineCount(total, total - last_with_text)


def find_aligned_length(counts: Sequence[LineCount]) -> int | None:
    """Return how many lines of each file to use, or None if they differ in more than blank ends."""
    if len({count.total for count in counts}) == 1:
        return counts[0].total
    length = max(count.total - count.blank_at_end for count in counts)
    return length if all(count.total >= length for count in counts) else None


def trim_blank_ends(texts: Sequence[list[str]]) -> list[list[str]]:
    """Drop the blank last sentences of aligned texts, if that makes their lengths equal."""
    length = find_aligned_length([count_lines(text) for text in texts])
    return [text[:length] for text in texts]


def _split_at_line_ends(texts: Iterator[str]) -> Iterator[str]:
    """Regroup text into blocks of whole lines.

    A lone CR ends a line only if the file has no LF, or has just the one that an editor adds last.
    """
    rest, ends_with_cr = "", None
    for text in texts:
        rest += text
        if ends_with_cr is None:
            ends_with_cr = _detect_cr_line_ends(rest)
        if ends_with_cr is not None:
            rest = yield from _yield_whole_lines(rest, ends_with_cr)
    if ends_with_cr is not False:
        rest = yield from _yield_whole_lines(rest.removesuffix("\n"), ends_with_cr=True)
    if rest.lstrip(_BOM):
        yield rest + "\n"


def _detect_cr_line_ends(start: str) -> bool | None:
    """Say whether CR ends this file's lines, or return None if its start is too short to tell."""
    first, line_feed, more = start.partition("\n")
    count = first.rstrip().count("\r")
    if more or (line_feed and count <= _MAX_STRAY_CRS):
        if count > 1:
            logger.warning(
                f"The first line holds {count} carriage returns, which count as spaces since "
                "it ends with a line feed. If they should end lines, convert the file."
            )
        return False
    return "\r" in first if len(first) > MAX_LINE_CHARACTERS + 1 else None


def _yield_whole_lines(text: str, ends_with_cr: bool) -> Generator[str, None, str]:
    """Yield the whole lines of `text`, if it has any, and return the rest."""
    line_feed = more = ""
    if ends_with_cr:
        text, line_feed, more = text.partition("\n")
        text = text.replace("\r", "\n")
    too_long = _TOO_LONG.search(text) if len(text) > MAX_LINE_CHARACTERS else None
    if end := text.rfind("\n", 0, too_long.start() if too_long else None) + 1:
        yield text[:end]
    if too_long:
        raise LineError(
            f"longer than {MAX_LINE_CHARACTERS:,} characters. "
            "The file should hold one sentence a line."
        )
    if more:
        raise LineError("has an LF, but the lines before it end with CR. Convert all ends to LF.")
    return text[end:] + line_feed
