"""This module reads PREFIX.SOURCE and PREFIX.TARGET, whose lines translate each other."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from mtdist.data.readers.corpus import Row
from mtdist.errors import DataError
from mtdist.text.lines import LineCount, count_lines, find_aligned_length, read_sentences
from mtdist.text.stream import COMPRESSORS, strip_compression


def find_text(prefix: Path, language: str | None) -> Path | None:
    """Return the file PREFIX.LANGUAGE, which may be compressed, or None if there is none."""
    paths = (Path(_format_name(prefix, language) + suffix) for suffix in ("", *COMPRESSORS))
    return next(filter(Path.exists, paths), None)


def is_one_side(path: Path, languages: Iterable[str | None]) -> bool:
    """Return whether a file's name ends with one of the languages, as train.en does."""
    return any(strip_compression(path).name.endswith(f".{code}") for code in languages)


def explain_missing_text(
    prefix: Path, language: str | None, languages: Iterable[str | None]
) -> DataError:
    """Return the error for a prefix that lacks the file for one of the `languages`."""
    if is_one_side(prefix, languages):
        meant = shlex.quote(str(strip_compression(prefix)).rpartition(".")[0])
        return DataError(
            f"{prefix} names the file of one language. In place of the files, give their prefix "
            f"once: {meant}"
        )
    return DataError(
        f"There is no file {_format_name(prefix, language)}, plain or compressed. "
        "A prefix is the path of the text without its '.LANG' ending."
        + (" Only --validpref and --testpref take a comma list." if "," in str(prefix) else "")
    )


def read_aligned(files: Sequence[Path], encoding: str) -> Iterator[Row]:
    """Yield the pairs of two files. Blank last lines that only one of them has are dropped."""
    sides = [read_sentences(file, encoding, "reading") for file in files]
    done = length = 0
    for length, (source, target) in enumerate(zip_longest(*sides), 1):
        if source is None or target is None:
            counts = [count_lines(read_sentences(file, encoding, "counting")) for file in files]
            length = require_aligned(files, counts)
            break
        if source or target:
            if length > done + 1:  # blank pairs wait until it is clear that they are not the end
                yield from _list_blank_rows(done, length - 1)
            yield (done := length), source, target
    yield from _list_blank_rows(done, length)


def require_aligned(paths: Sequence[Path], counts: Sequence[LineCount]) -> int:
    """Return the number of sentences that the files of a corpus have in common."""
    length = find_aligned_length(counts)
    if length is None:
        raise DataError(
            f"{paths[0]} has {counts[0].total} lines, but {paths[1]} has {counts[1].total}. "
            "Line N of one must translate line N of the other."
        )
    if not length:
        raise DataError(f"{paths[0]} is empty.")
    return length


def _list_blank_rows(after: int, last: int) -> Iterator[Row]:
    return ((number, "", "") for number in range(after + 1, last + 1))


def _format_name(prefix: Path, language: str | None) -> str:
    return f"{prefix}.{language}" if language else str(prefix)
