"""This module reads Excel workbooks, with the values that Excel last computed for their cells."""

import datetime
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from typing import Any

from mtdist.data.readers.columns import get_numbered_columns, names_languages, quote_cells
from mtdist.data.readers.corpus import ReadRows, Request, Row
from mtdist.data.readers.header import (
    Layout,
    TableRow,
    drop_titles,
    find_header,
    find_layouts,
    take_head,
)
from mtdist.data.readers.table import select_pairs
from mtdist.errors import ConfigError, DataError
from mtdist.terminal import show_progress_bar
from mtdist.text.stream import open_seekable
from mtdist.text.tokenizer import LanguagePair

logger = logging.getLogger(__name__)

_Sheets = dict[str, Layout]
_Cells = tuple[Any, ...]


def open_excel(request: Request) -> dict[LanguagePair, ReadRows]:
    """Open a workbook. Its visible sheets are read in turn, if their headers hold a direction."""
    with _load(request) as book:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        heads = {sheet.title: take_head(_format_rows(_read_cells(sheet))) for sheet in visible}
    titles = [title for title in heads if drop_titles(heads[title])] or list(heads)[:1]
    heads = {title: heads[title] for title in titles}
    is_plain = len(heads) < 2 or get_numbered_columns(request)
    by_pair: dict[LanguagePair, _Sheets] = {}
    for title, head in heads.items():
        for pair, layout in (find_layouts if is_plain else find_header)(head, request).items():
            by_pair.setdefault(pair, {})[title] = layout
    if not (by_pair and (request.columns or all(map(_show_languages, by_pair, by_pair.values())))):
        raise DataError(
            f"{request.path} has the sheets {quote_cells(heads)}, which do not show their "
            "languages. Name the columns after those, or save one sheet as a file of its own. To "
            "read all sheets, give --columns SOURCE,TARGET, or `columns` in the corpus's entry."
        )
    if unread := [title for title in heads if all(title not in s for s in by_pair.values())]:
        logger.warning(
            f"{request.path}: sheets without a header for the wanted languages are not read: "
            + quote_cells(unread)
        )
    return {pair: partial(_read_rows, request, sheets) for pair, sheets in by_pair.items()}


def _show_languages(pair: LanguagePair, sheets: _Sheets) -> bool:
    """Return whether sheets can be joined. Each may have another language under "Target"."""
    named = (names_languages(at.header, at.columns, pair) for at in sheets.values())
    return len(sheets) == 1 or all(named)


def _read_rows(request: Request, sheets: _Sheets) -> Iterator[Row]:
    with _load(request) as book:
        for title, layout in sheets.items():
            sheet, blank = book[title], set[str]()
            with show_progress_bar(f"reading {request.path.name}", sheet.max_row) as advance:
                cells = _note_blank_cells(_read_cells(sheet), layout, blank)
                for row in select_pairs(_format_rows(cells), layout):
                    advance(1)
                    yield row
            if blank:
                _require_no_formula(request, title, blank)


def _note_blank_cells(rows: Iterable[_Cells], layout: Layout, blank: set[str]) -> Iterator[_Cells]:
    """Pass the rows on, and add to `blank` the pairs' cells that are stored without a value."""
    from openpyxl.cell.read_only import EMPTY_CELL

    for cells in rows:
        for cell in (cells[column] for column in layout.columns if column < len(cells)):
            if cell is not EMPTY_CELL and cell.value is None and cell.data_type == "n":
                blank.add(cell.coordinate)
        yield cells


def _require_no_formula(request: Request, title: str, blank: set[str]) -> None:
    """Refuse formulas without a stored result, which programs other than spreadsheets write."""
    with _load(request, data_only=False) as book:
        for cell in chain.from_iterable(_read_cells(book[title])):
            if cell.data_type == "f" and cell.coordinate in blank:
                raise DataError(
                    f"{request.path}, sheet {title!r}: the formula in {cell.coordinate} has never "
                    "been computed. Open the file in a spreadsheet, and save it."
                )


@contextmanager
def _load(request: Request, *, data_only: bool = True) -> Iterator[Any]:
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise ConfigError(f"Reading {request.path} needs: pip install openpyxl") from None
    # openpyxl warns of the styles and extensions that it would lose if it saved the file.
    warnings.filterwarnings("ignore", module="openpyxl")
    with open_seekable(request.path) as file:
        try:
            with closing(load_workbook(file, read_only=True, data_only=data_only)) as book:
                yield book
        except (DataError, MemoryError):
            raise
        except Exception as error:  # openpyxl passes on the errors of zipfile and of XML parsers
            raise DataError(
                f"{request.path} is damaged, has a password or is not an .xlsx workbook "
                f"({error!r}). Open it in a spreadsheet, and save it as .xlsx."
            ) from None


def _read_cells(sheet: Any) -> Iterator[_Cells]:
    sheet.reset_dimensions()  # some programs store a size that is too small
    yield from sheet.iter_rows()


def _format_rows(rows: Iterable[_Cells]) -> Iterator[TableRow]:
    return enumerate(([_format_cell(cell) for cell in cells] for cells in rows), 1)


def _format_cell(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    match value := None if cell.data_type == "e" else cell.value:  # an error, such as #N/A
        case None:
            return ""
        case str():  # Excel escapes control characters, and may escape an emoji's two halves
            return (
                str(unescape(value)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
        case bool():
            return str(value).upper()
        case int() | float():
            return f"{100 * value:.15g}%" if "%" in cell.number_format else f"{value:.15g}"
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
    return str(value)
