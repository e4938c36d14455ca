"""This module opens the corpora that options name, with the reader that suits each."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mtdist.config.sections.corpora import CorpusEntry, CorpusFormatConfig
from mtdist.data.readers.aligned import explain_missing_text, find_text, is_one_side, read_aligned
from mtdist.data.readers.corpus import ReadRows, Request, TextCorpus
from mtdist.data.readers.csv import open_csv
from mtdist.data.readers.excel import open_excel
from mtdist.data.readers.jsonl import open_jsonl
from mtdist.data.readers.parquet import open_parquet
from mtdist.data.readers.speech import locate_clips
from mtdist.data.readers.tmx import open_tmx
from mtdist.data.readers.tsv import open_tsv
from mtdist.errors import DataError, describe_os_error
from mtdist.text.stream import STANDARD_STREAM, strip_compression
from mtdist.text.tokenizer import LanguagePair

_Reader = Callable[[Request], dict[LanguagePair, ReadRows]]

_MAX_NAME_CHARACTERS = 60


def open_corpus(
    entry: CorpusEntry, wanted: Sequence[LanguagePair], config: CorpusFormatConfig
) -> list[TextCorpus]:
    """Return a corpus for each of the `wanted` directions that the entry holds, and at least one.

    The entry's own `source` and `target` narrow or replace `wanted`.
    """
    columns = entry.columns or config.columns
    request = Request(entry.path, _choose_directions(entry, wanted), columns, config.encoding)
    try:
        return [*map(_find_clips, _open(request))]
    except OSError as error:
        raise DataError(f"Cannot read {describe_os_error(error)}.") from None


def _find_clips(corpus: TextCorpus) -> TextCorpus:
    """Return a corpus of speech with absolute paths as its sources, and any other as it is."""
    if not corpus.languages.is_speech:
        return corpus
    return replace(corpus, read_rows=partial(locate_clips, corpus.read_rows, corpus.path.parent))


def _choose_directions(
    entry: CorpusEntry, wanted: Sequence[LanguagePair]
) -> tuple[LanguagePair, ...]:
    if entry.source and entry.target:
        return (LanguagePair(entry.source, entry.target),)
    replaced = [LanguagePair(entry.source or s, entry.target or t) for s, t in wanted]
    return tuple(dict.fromkeys([pair for pair in replaced if pair in wanted] or replaced))


def _open(request: Request) -> list[TextCorpus]:
    path, codes = request.path, [code for pair in request.wanted for code in pair]
    reader = _choose_reader(path)
    if not (reader and path.is_file()):
        files = {code: file for code in codes if (file := find_text(path, code))}
        if held := [pair for pair in request.wanted if files.keys() >= set(pair)]:
            return [_open_aligned(request, pair, [files[code] for code in pair]) for pair in held]
        is_prefix = not (reader or path.exists() or path == STANDARD_STREAM)
        if files or is_prefix or is_one_side(path, codes):
            raise explain_missing_text(path, next(c for c in codes if c not in files), codes)
    _require_regular_file(path)
    reader = reader or open_tsv
    name = _make_name(strip_compression(path).stem)
    settings = json.dumps([reader.__name__, request.encoding, request.columns, request.wanted])
    return [
        TextCorpus(path, name, pair, (path,), settings, read_rows)
        for pair, read_rows in reader(request).items()
    ]


def _open_aligned(request: Request, pair: LanguagePair, files: list[Path]) -> TextCorpus:
    if pair.source == pair.target:
        raise DataError(
            f"Both languages are {pair.source}, so {files[0]} would be its own translation. To "
            "rewrite text within one language, give each file its own code, such as src and tgt."
        )
    for file in files:
        _require_regular_file(file)
    path, settings = request.path, json.dumps(["aligned", request.encoding])
    read_rows = partial(read_aligned, files, request.encoding)
    return TextCorpus(path, _make_name(path.name), pair, tuple(files), settings, read_rows)


def _choose_reader(path: Path) -> _Reader | None:
    match strip_compression(path).suffix.lower():
        case ".tsv" | ".tab" | ".txt":
            return open_tsv
        case ".csv":
            return open_csv
        case ".xlsx" | ".xlsm":
            return open_excel
        case ".xls" | ".xlsb" | ".ods" | ".numbers":
            return _refuse_spreadsheet
        case ".jsonl" | ".ndjson" | ".json":
            return open_jsonl
        case ".parquet":
            return open_parquet
        case ".tmx":
            return open_tmx
    return None


def _refuse_spreadsheet(request: Request) -> dict[LanguagePair, ReadRows]:
    raise DataError(
        f"{request.path} is in a spreadsheet format that mtdist does not read. Save it as .xlsx, "
        "or as CSV in UTF-8."
    )


def _require_regular_file(path: Path) -> None:
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name the files or the prefixes in it.")
    if not (path.exists() or path == STANDARD_STREAM):
        raise DataError(f"There is no file {path}.")
    if path == STANDARD_STREAM or not path.is_file():
        raise DataError(
            f"{path} is a pipe or a device, but a corpus is read more than once. Save it as a file."
        )


def _make_name(stem: str) -> str:
    """Return a name that can stand in a line of the log, and can name a dashboard's folder."""
    name = "".join(c if c.isprintable() and c not in " |\\" else "_" for c in stem)
    return name.strip(".")[:_MAX_NAME_CHARACTERS] or "corpus"
