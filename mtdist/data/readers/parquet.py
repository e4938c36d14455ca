"""This module reads two columns of a Parquet file, in batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from mtdist.data.readers.columns import (
    choose_columns,
    explain_missing_columns,
    quote_cells,
    require_text,
)
from mtdist.data.readers.corpus import HEAD_ROWS, ReadRows, Request, Row
from mtdist.data.readers.jsonl import NESTING_KEY
from mtdist.errors import ConfigError, DataError
from mtdist.terminal import show_progress_bar
from mtdist.text.lines import clean_sentence
from mtdist.text.stream import open_seekable
from mtdist.text.tokenizer import LanguagePair

_BATCH_ROWS = 8192
_BUFFER_BYTES = 2**20  # without a buffer, pyarrow loads a column's whole row group


def open_parquet(request: Request) -> dict[LanguagePair, ReadRows]:
    """Open a Parquet file, whose languages are columns or the fields of a `translation` struct."""
    with _load(request) as file:
        from pyarrow import types

        fields, prefix = list(file.schema_arrow), ""
        for field in file.schema_arrow:
            if field.name == NESTING_KEY and types.is_struct(field.type):
                fields, prefix = list(field.type), f"{NESTING_KEY}."
    labels = [field.name for field in fields]
    if not (found := choose_columns(labels, request)):
        raise explain_missing_columns(request, labels, "columns")
    for field in (fields[column] for columns in found.values() for column in columns):
        if types.is_nested(field.type):
            raise DataError(
                f"In {request.path}, {quote_cells([field.name])} holds lists or structs. Each row "
                "should have one text for each language."
            )
    chosen = {pair: [prefix + labels[c] for c in columns] for pair, columns in found.items()}
    with _load(request) as file:
        for names in chosen.values():
            require_text(_read_batches(file, names, HEAD_ROWS), names, request)
    return {pair: partial(_read_rows, request, names) for pair, names in chosen.items()}


def _read_rows(request: Request, names: list[str]) -> Iterator[Row]:
    description = f"reading {request.path.name}"
    with _load(request) as file, show_progress_bar(description, file.metadata.num_rows) as advance:
        yield from _read_batches(file, names, _BATCH_ROWS, advance)


def _read_batches(
    file: Any, names: list[str], size: int, advance: Callable[[int], object] = lambda rows: None
) -> Iterator[Row]:
    import pyarrow

    numbers = count(1)
    # Threads would make it unsafe to fork the processes that work on the rows.
    for batch in file.iter_batches(size, columns=names, use_threads=False):
        table = pyarrow.Table.from_batches([batch]).flatten()
        sources, targets = (table[name].cast("string").to_pylist() for name in names)
        for source, target in zip(sources, targets, strict=True):
            yield next(numbers), clean_sentence(source or ""), clean_sentence(target or "")
        advance(len(batch))


@contextmanager
def _load(request: Request) -> Iterator[Any]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise ConfigError(f"Reading {request.path} needs: pip install pyarrow") from None
    with open_seekable(request.path) as file:
        try:
            yield parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (ArrowException, OSError, UnicodeError) as error:
            raise DataError(
                f"{request.path} is damaged, or is not a Parquet file of text ({str(error)!r})."
            ) from None
