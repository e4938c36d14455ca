"""This module reads CSV files, with the delimiter that their first rows show."""

import csv
import re
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from mtdist.data.readers.corpus import HEAD_ROWS, ReadRows, Request
from mtdist.data.readers.header import TableRow
from mtdist.data.readers.table import open_delimited
from mtdist.errors import DataError
from mtdist.text.lines import read_lines
from mtdist.text.tokenizer import LanguagePair

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = "\t;|,"  # the rarer in prose comes first, and wins a tie
_SEP_LINE = re.compile(r'"?sep=([^\w"])"?[\t;,]*', re.IGNORECASE)


def open_csv(request: Request) -> dict[LanguagePair, ReadRows]:
    """Open a CSV file. Excel's `sep=;` line may name its delimiter."""
    head = list(islice(read_lines(request.path, request.encoding), HEAD_ROWS))
    if named := _SEP_LINE.fullmatch(head[0] if head else ""):
        delimiter = named[1]
    else:  # csv.Sniffer counts characters, and takes a comma in most sentences for the delimiter
        delimiter = max(_DELIMITERS, key=partial(_count_even_rows, head))

    def read_table(activity: str) -> Generator[TableRow, None, None]:
        rows = read_quoted(request, delimiter, activity)
        yield from islice(rows, bool(named), None)

    return open_delimited(request, read_table)


def read_quoted(request: Request, delimiter: str, activity: str) -> Generator[TableRow, None, None]:
    """Yield the rows of a file with CSV's quoting. Each has the number of its first line."""
    reader = _parse(read_lines(request.path, request.encoding, activity), delimiter)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{request.path}, line {number}: a cell starts with a double quote, and does not end "
            f'with one ({error}). Put the whole cell in quotes, and write "" for each quote in it.'
        ) from None


def _parse(lines: Iterable[str], delimiter: str, *, strict: bool = True) -> "Reader":
    # The csv module would end a row at a stray CR.
    ended = (line.lstrip("\ufeff").replace("\r", " ") + "\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=strict)


def _count_even_rows(lines: list[str], delimiter: str) -> int:
    """Count the rows that a delimiter cuts into the commonest number of cells, if over one."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        widths.update(len(cells) for cells in _parse(lines, delimiter, strict=False))
    return max((count for width, count in widths.items() if width > 1), default=0)
