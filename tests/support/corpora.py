"""These functions write corpora as people's programs do, and read them with mtdist."""

import csv
import json
from pathlib import Path
from xml.sax.saxutils import escape

from mtdist.config.sections.corpora import CorpusEntry, CorpusFormatConfig
from mtdist.data.readers.opening import open_corpus
from mtdist.text.tokenizer import LanguagePair

FORMATS = ["tsv", "csv", "xlsx", "jsonl", "json", "parquet", "tmx"]


def open_file(path, wanted="en-de", encoding="utf-8", **entry):
    pairs = [LanguagePair(*pair.split("-")) for pair in wanted.split(",")]
    config = CorpusFormatConfig(encoding=encoding)
    return open_corpus(CorpusEntry(path=path, **entry), pairs, config)


def read_directions(path, wanted, **entry):
    corpora = open_file(path, wanted, **entry)
    return {str(c.languages): [row[1:] for row in c.read_rows()] for c in corpora}


def read_pairs(path, wanted="en-de", **entry):
    (pairs,) = read_directions(path, wanted, **entry).values()
    return pairs


def write_text(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def write_workbook(name, **sheets):
    from openpyxl import Workbook

    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def write_tmx(name, units, prolog='<?xml version="1.0"?>', encoding="utf-8"):
    """Write units that map language tags to the XML of their segments."""
    body = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{tag}"><seg>{xml}</seg></tuv>' for tag, xml in unit.items())
        + "</tu>\n"
        for unit in units
    )
    text = f'{prolog}\n<tmx version="1.4"><header/><body>\n{body}</body></tmx>'
    return write_text(name, text, encoding)


def write_corpus(name, rows, header=("en", "de")):
    """Write rows of text in the format that the name's suffix stands for."""
    records = [dict(zip(header, row, strict=True)) for row in rows]
    match Path(name).suffix:
        case ".tsv":
            write_text(name, "".join("\t".join(row) + "\n" for row in [header, *rows]))
        case ".csv":
            with Path(name).open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([header, *rows])
        case ".xlsx":
            write_workbook(name, pairs=[header, *rows])
        case ".jsonl":
            write_text(name, "".join(json.dumps({"translation": r}) + "\n" for r in records))
        case ".json":
            write_text(name, json.dumps(records, indent=2, ensure_ascii=False))
        case ".parquet":
            from pyarrow import parquet, table

            parquet.write_table(table({"translation": records}), name)
        case ".tmx":
            write_tmx(name, [{tag: escape(text) for tag, text in r.items()} for r in records])
    return name
