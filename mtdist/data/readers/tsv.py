"""This module reads TSV files, in which a quote is text unless a spreadsheet has added it."""

import re
from collections.abc import Generator
from functools import cache
from itertools import islice, repeat

from mtdist.data.readers.corpus import ReadRows, Request
from mtdist.data.readers.csv import read_quoted
from mtdist.data.readers.header import TableRow
from mtdist.data.readers.table import open_delimited
from mtdist.text.lines import read_blocks, split_into_lines
from mtdist.text.tokenizer import LanguagePair

_SAMPLE_BLOCKS = 2
_QUOTED_CELL = re.compile(r'(?<![^\t\n]) *+"((?:[^"]++|"")*+)"(?![^\t\r\n])')
_LETTER = re.compile(r"[^\W\d_]")


def open_tsv(request: Request) -> dict[LanguagePair, ReadRows]:
    """Open a file with tabs between its columns."""
    path, encoding = request.path, request.encoding

    @cache
    def is_quoted() -> bool:
        blocks = read_blocks(path, encoding)
        with_quotes = (block for block in blocks if '"' in block)
        sample = [*islice(blocks, _SAMPLE_BLOCKS), *islice(with_quotes, _SAMPLE_BLOCKS)]
        return _has_added_quotes("".join(sample))

    def read_table(activity: str) -> Generator[TableRow, None, None]:
        done = 0
        for block in read_blocks(path, encoding, activity):
            if '"' in block and is_quoted():  # up to here, both ways of reading agree
                break
            lines = split_into_lines(block)
            yield from enumerate(map(str.split, lines, repeat("\t")), done + 1)
            done += len(lines)
        else:
            return
        yield from islice(read_quoted(request, "\t", activity), done, None)

    return open_delimited(request, read_table)


def _has_added_quotes(sample: str) -> bool:
    """Return whether more quotes stand where a spreadsheet puts them than where it does not.

    A writer quotes every cell of text, or those with a quote, a tab or a line break. Excel also
    quotes those with a comma.
    """
    cells = list(_QUOTED_CELL.finditer(sample))
    unquoted = _QUOTED_CELL.sub("", sample)
    quotes_all = not _LETTER.search(unquoted.partition("\n")[2])  # a header may go without
    quotes_commas = "," not in unquoted
    tabs = max(line.count("\t") for line in unquoted.split("\n"))

    def is_added(cell: re.Match[str]) -> bool:
        text = cell[1]
        if "\t" in text:  # two lone quotes may enclose the real end of a cell
            before = sample[sample.rfind("\n", 0, cell.start()) + 1 : cell.start()]
            after = sample[cell.end() : sample.find("\n", cell.end())]
            return "\n" not in text and (before + after).count("\t") >= max(tabs, 1)
        return quotes_all or '"' in text or "\n" in text or (quotes_commas and "," in text)

    added = sum(map(is_added, cells))
    return added > len(cells) - added + unquoted.count('"') / 2
