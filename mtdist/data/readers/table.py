"""This module takes the pairs from a table's rows, and keeps shifted cells out of them."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial

from mtdist.data.readers.corpus import ReadRows, Request, Row
from mtdist.data.readers.header import (
    Layout,
    TableRow,
    drop_titles,
    find_layouts,
    find_usual_width,
    get_cell,
    take_head,
)
from mtdist.errors import DataError
from mtdist.text.lines import clean_sentence
from mtdist.text.tokenizer import LanguagePair

logger = logging.getLogger(__name__)

ReadTable = Callable[[str], Generator[TableRow, None, None]]
"""This function yields a table's rows. Its argument names a progress bar, or is empty."""

_MAX_SHIFTED_SHARE = 0.02
# Spreadsheets and databases write these for a cell that has no value.
_NO_VALUE = frozenset(r"#N/A #NAME? #VALUE! #REF! #DIV/0! #NUM! #NULL! #SPILL! #ERROR! \N".split())


def open_delimited(request: Request, read_table: ReadTable) -> dict[LanguagePair, ReadRows]:
    """Open a table of text, in which a stray delimiter or line break shifts a row's cells."""
    with closing(read_table("")) as rows:
        head = take_head(rows)

    def read_rows(layout: Layout) -> Iterator[Row]:
        return select_pairs(_blank_shifted(read_table("reading"), head, layout, request), layout)

    return {pair: partial(read_rows, at) for pair, at in find_layouts(head, request).items()}


def select_pairs(rows: Iterable[TableRow], layout: Layout) -> Iterator[Row]:
    """Yield the pair in each row below the header. Empty rows and repeated headers have none."""
    (left, right), header, start = layout
    names = [clean_sentence(get_cell(header, column)) for column in (left, right)]
    for number, cells in rows:
        try:
            source, target = clean_sentence(cells[left]), clean_sentence(cells[right])
        except IndexError:
            source, target = (clean_sentence(get_cell(cells, column)) for column in (left, right))
        if source == names[0] and target == names[1] and header:
            continue
        if number > start and (source or target or "".join(cells).strip()):
            yield (
                number,
                "" if source in _NO_VALUE else source,
                "" if target in _NO_VALUE else target,
            )


def _blank_shifted(
    rows: Iterable[TableRow], head: Sequence[TableRow], layout: Layout, request: Request
) -> Iterator[TableRow]:
    """Make each row whose cells may have shifted a source without a target, so it is counted."""
    body = [row for row in drop_titles(head) if row[0] > layout.start]
    usual, last = find_usual_width(body), max(layout.columns)
    width = len(layout.header) or max(usual, last + 1)
    fills = Counter(
        column for _, cells in body for column, cell in enumerate(cells) if cell.strip()
    )
    # Writers may drop the empty cells at a row's end, but not those that usually have text.
    least = 1 + max((column for column, n in fills.items() if 2 * n > len(body)), default=0)

    def is_shifted(cells: list[str]) -> bool:
        if len(cells) < width:
            return last < len(cells) < least
        return bool("".join(cells[width:]).strip()) or not (
            last + 1 == width or len(cells) == usual
        )

    count = first = number = 0
    for row in rows:
        number, cells = row
        if len(cells) == width or number <= layout.start or not is_shifted(cells):
            yield row
        elif text := " ".join(cells).strip():
            count, first = count + 1, first or number
            yield number, [""] * layout.columns[0] + [text]
    if count:
        finding = (
            f"{request.path}, line {first}: the row does not have the table's {width} cells"
            + (f", nor do {count - 1:,} later rows" if count > 1 else "")
            + ". A stray tab, comma or line break may have shifted the text."
        )
        if count > _MAX_SHIFTED_SHARE * number:
            raise DataError(f"{finding} Remove it, or put its cell in double quotes.")
        logger.warning(f"{finding} Such a row counts as one that lacks a side.")
