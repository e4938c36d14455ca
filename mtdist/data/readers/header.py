"""This module finds a table's header, or makes sure that it has none, from its first rows."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from mtdist.data.readers.columns import (
    HOW_TO_CHOOSE,
    Columns,
    choose_columns,
    choose_direction,
    explain_missing_columns,
    get_numbered_columns,
    quote_cells,
    require_text,
    require_unreversed,
)
from mtdist.data.readers.corpus import HEAD_ROWS, Request, Row
from mtdist.data.readers.labels import SOURCE, TARGET, find_language, mentions, parse_label
from mtdist.data.readers.speech import find_speech_columns
from mtdist.errors import DataError
from mtdist.text.tokenizer import LanguagePair

logger = logging.getLogger(__name__)

TableRow = tuple[int, list[str]]
"""A table's row is its number, counted from 1, and its cells."""

_MAX_TITLE_ROWS = 20
_MIN_TABLE_SHARE = 0.2  # below this share of rows, a second cell comes from a stray tab
_MIN_LONGER_ROWS = 20
_SHORT_NAME = re.compile(r"\S{1,20}( \S{1,20})?(?<![.!?\u3002\uff01\uff1f])")
_IDENTIFIER = re.compile(r"[A-Za-z]+(_\w+|\d)|(?i:col|column|field) \w|[01]")
_NUMBER = re.compile(r"[-+]?[\d.,]+")


class Layout(NamedTuple):
    """A layout says where the pairs of one direction stand in a table."""

    columns: Columns
    header: list[str]
    """The header's cells, if there is a header."""
    start: int
    """The number of the header's row, or 0. The pairs follow it."""


def take_head(rows: Iterable[TableRow]) -> list[TableRow]:
    """Return the first rows that are not empty."""
    return list(islice((row for row in rows if _count_filled(row[1])), HEAD_ROWS))


def drop_titles(head: Iterable[TableRow]) -> list[TableRow]:
    """Return the rows that have text in two or more cells."""
    return [row for row in head if _count_filled(row[1]) > 1]


def find_layouts(head: Sequence[TableRow], request: Request) -> dict[LanguagePair, Layout]:
    """Return the layout of each wanted direction that a table holds, and at least one."""
    if found := find_header(head, request):
        return found
    if not head:
        raise DataError(f"{request.path} is empty.")
    if len(table := drop_titles(head)) < _MIN_TABLE_SHARE * len(head):
        source, target = request.wanted[0]
        raise DataError(
            f"{request.path} has a single column of text. If each language has a file of its own, "
            f"call them PREFIX.{source} and PREFIX.{target}, and name PREFIX. If commas or "
            "semicolons separate its columns, end its name with .csv."
        )
    columns = _choose_unnamed_columns(table, request)
    pair = choose_direction(request, [], columns)
    if not request.columns:
        rows = _select_columns(table, columns)
        require_text(rows, [str(column + 1) for column in columns], request)
        if _may_be_header(rows, pair):
            raise _explain_doubtful_header(table[0], columns, request)
        require_unreversed(request, pair)
        source, target = (quote_cells([cell]) for cell in rows[0][1:])
        logger.info(
            f"{request.path} has no header, so its first row is read as a pair: "
            f"{pair.source} {source}, {pair.target} {target}"
        )
    return {pair: Layout(columns, [], 0)}


def find_header(head: Sequence[TableRow], request: Request) -> dict[LanguagePair, Layout]:
    """Return the layouts that a header gives, or none if no header has wanted columns."""
    head = drop_titles(head)
    if numbered := get_numbered_columns(request):
        head = head[:1] if _starts_with_header(head, numbered) else []
    for index, (number, cells) in enumerate(head[:_MAX_TITLE_ROWS]):
        if not (found := choose_columns(cells, request)):
            continue
        if not request.columns:
            _require_no_pair(head[:index], found.values(), head[index], request)
            for below in head[index + 1 : index + 2]:  # as with "Source" above "English"
                if lower := choose_columns(below[1], request):
                    found, (number, cells) = lower, below
            for columns in found.values():
                rows = _select_columns((row for row in head if row[0] > number), columns)
                require_text(rows, [cells[column] for column in columns], request)
        return {pair: Layout(columns, cells, number) for pair, columns in found.items()}
    return {}


def get_cell(cells: Sequence[str], column: int) -> str:
    """Return a cell without the spaces around it. A short row ends in empty cells."""
    return cells[column].strip() if column < len(cells) else ""


def find_usual_width(head: Sequence[TableRow]) -> int:
    """Return the number of cells that most rows have, and the lower number in a tie."""
    counts = Counter(len(cells) for _, cells in head)
    return max(sorted(counts), key=counts.__getitem__, default=0)


def _choose_unnamed_columns(table: Sequence[TableRow], request: Request) -> Columns:
    """Return the columns that are given as numbers, or else the only two."""
    first, columns = table[0][1], get_numbered_columns(request)
    if request.columns:
        if not columns or all(max(columns) >= len(cells) for _, cells in table):
            raise explain_missing_columns(request, first, "columns")
        return columns
    width = find_usual_width(table)
    usual = [cells for _, cells in table if len(cells) == width]
    left, right, *more = (c for c in range(width) if any(get_cell(cells, c) for cells in usual))
    if more or _starts_with_header(table, (left, right)):
        raise explain_missing_columns(request, first, "header")
    return left, right


def _select_columns(rows: Iterable[TableRow], columns: Columns) -> list[Row]:
    left, right = columns
    return [(number, get_cell(cells, left), get_cell(cells, right)) for number, cells in rows]


def _may_be_header(rows: Sequence[Row], pair: LanguagePair) -> bool:
    """Return whether the first row is partly like a header, as `English` beside `Antwort` is."""
    left, right = cells = rows[0][1:]
    is_named = any(find_language(cells, code) for code in pair) or any(map(_names_side, cells))
    is_named |= pair.is_speech and any(find_speech_columns(cells, pair.target))
    is_described = any(
        mentions(source, pair.source, SOURCE) and mentions(target, pair.target, TARGET)
        for source, target in ((left, right), (right, left))
    )
    # In any language, a header stands out as a word or two above nothing but sentences.
    is_short = [all(map(_SHORT_NAME.fullmatch, row[1:])) for row in rows if all(row[1:])]
    stands_out = len(is_short) > _MIN_LONGER_ROWS and is_short[0] and not any(is_short[1:])
    return left != right and (is_named or is_described or stands_out)


def _starts_with_header(head: Sequence[TableRow], columns: Columns) -> bool:
    """Return whether the first row is a header, whatever languages are wanted."""
    if not head:
        return False
    first = head[0][1]
    names = [get_cell(first, column) for column in columns]
    meanings = {parse_label(name).language or name.lower() for name in names}
    if len(meanings) == 2 and all(map(_is_column_name, names)):
        return True
    return any(  # a word above a column of numbers
        cell.strip() and not _NUMBER.fullmatch(cell.strip()) and _holds_numbers(head[1:], column)
        for column, cell in enumerate(first)
    )


def _holds_numbers(rows: Sequence[TableRow], column: int) -> bool:
    return len(rows) > 1 and all(_NUMBER.fullmatch(get_cell(cells, column)) for _, cells in rows)


def _is_column_name(cell: str) -> bool:
    if _IDENTIFIER.fullmatch(cell) or _names_side(cell):
        return True
    # Most short words are the name or the code of some language: "Hi", "No", "yes".
    language = parse_label(cell).language
    is_common = language is not None and len(language.language or "") == 2
    return is_common and not (len(cell) <= 3 and cell.istitle())


def _names_side(cell: str) -> bool:
    return parse_label(cell).side is not None


def _require_no_pair(
    above: Sequence[TableRow], chosen: Iterable[Columns], header: TableRow, request: Request
) -> None:
    """Refuse to take rows for a title if they have text on both sides."""
    for columns in chosen:
        if any(all(get_cell(cells, column) for column in columns) for _, cells in above):
            raise _explain_doubtful_header(header, columns, request)


def _explain_doubtful_header(row: TableRow, columns: Columns, request: Request) -> DataError:
    names = quote_cells(get_cell(row[1], column) for column in columns)
    return DataError(
        f"{request.path}, row {row[0]}: {names} may be a header or a pair. {HOW_TO_CHOOSE}\n"
        "Give those names if it is the header, and any rows above it are skipped. Give "
        f"{columns[0] + 1},{columns[1] + 1} if the table has no header."
    )


def _count_filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
