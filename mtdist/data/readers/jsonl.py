"""This module reads JSON objects, one on each line or all in an array, a few at a time."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from mtdist.data.readers.columns import (
    choose_columns,
    explain_missing_columns,
    quote_cells,
    require_text,
)
from mtdist.data.readers.corpus import HEAD_ROWS, ReadRows, Request, Row
from mtdist.errors import DataError
from mtdist.text.lines import MAX_LINE_CHARACTERS, clean_sentence
from mtdist.text.stream import LineError, read_text
from mtdist.text.tokenizer import LanguagePair

NESTING_KEY = "translation"
"""Hugging Face's data sets keep the languages below this key."""

_MAX_OBJECT_CHARACTERS = 4 * MAX_LINE_CHARACTERS
_MAX_KEYS = 2000
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]\ufeff]|null)*")
# Numbers stay as they were typed. pandas writes NaN for a missing text.
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)


def open_jsonl(request: Request) -> dict[LanguagePair, ReadRows]:
    """Open a JSON file. It is searched until each wanted direction has shown its keys."""
    keys: dict[str, None] = {}
    searched = 0
    for count, (_, record) in enumerate(_read_objects(request, ""), 1):
        keys |= dict.fromkeys(record)
        if count >= HEAD_ROWS and len(keys) > searched:
            searched, found = len(keys), choose_columns(list(keys), request)
            if len(found) == (1 if request.columns else len(request.wanted)):
                break
        if len(keys) > _MAX_KEYS:
            break
    labels = list(keys)
    if not (found := choose_columns(labels, request)):
        raise explain_missing_columns(request, labels, "keys")
    chosen = {pair: [labels[column] for column in columns] for pair, columns in found.items()}
    for names in chosen.values():
        require_text(_read_rows(request, names, ""), names, request)
    return {pair: partial(_read_rows, request, names, "reading") for pair, names in chosen.items()}


def _read_rows(request: Request, keys: list[str], activity: str) -> Iterator[Row]:
    source_key, target_key = keys

    def get_text(key: str) -> str:
        value = record.get(key)
        if isinstance(value, str):
            value.encode()  # JSON can spell half of a surrogate pair, which no file can hold
            return clean_sentence(value)
        if isinstance(value, list | dict):
            raise DataError(
                f"{request.path}, row {number}: {quote_cells([key])} holds a list or an object. "
                "Each row should have one text for each language."
            )
        return "" if value is None else json.dumps(value)

    for number, record in _read_objects(request, activity):  # noqa: B007
        try:
            yield number, get_text(source_key), get_text(target_key)
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise DataError(
                f"{request.path}, row {number}: {half} is half of a character. Remove it."
            ) from None


def _read_objects(request: Request, activity: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object with its line's number, or with its own if several share a line."""
    text, line, number = "", 1, 0
    try:
        for more in chain(read_text(request.path, request.encoding, activity), [None]):
            text, counted, end = text + (more or ""), 0, 0
            while (start := _BETWEEN_OBJECTS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
                try:
                    record, end = _DECODER.raw_decode(text, start)
                except json.JSONDecodeError as error:
                    if more is not None and len(text) - start < _MAX_OBJECT_CHARACTERS:
                        break  # the object may end in the next piece
                    line += text.count("\n", counted, start)
                    raise _explain_syntax(request, line, error.msg) from None
                line, counted = line + text.count("\n", counted, start), start
                if not isinstance(record, dict):
                    raise _explain_syntax(request, line, "Expecting '{'")
                nested, number = record.get(NESTING_KEY), max(number + 1, line)
                yield number, nested if isinstance(nested, dict) else record
            text, line = text[start:], line + text.count("\n", counted, start)
    except LineError as error:
        line += text.count("\n")
        raise DataError(f"{request.path}, line {line}: {error}") from None
    except RecursionError:
        raise _explain_syntax(request, line, "Nested too deeply") from None


def _explain_syntax(request: Request, line: int, cause: str) -> DataError:
    pair = request.wanted[0]
    return DataError(
        f"{request.path}, line {line}: no valid JSON object of at most "
        f"{_MAX_OBJECT_CHARACTERS:,} characters starts here ({cause.removesuffix(' at')}). Each "
        f'pair should be an object, as in {{"{pair.source}": "...", "{pair.target}": "..."}}.'
    )
