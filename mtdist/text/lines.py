"""The one reader of users' text files."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from mtdist.errors import DataError

T = TypeVar("T")

MAX_LINE_CHARACTERS = 2**20
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2")
STANDARD_STREAM = Path("-")

_HEAD_BYTES = 2**16
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
}
# UTF-32's marks go first, because its little-endian one starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
# What other tools take for the end of a line or a column.
_SEPARATORS = re.compile("[\0\t\r\x0b\x0c\x1c-\x1f\x85\u2028\u2029]")


def read_sentences(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """One sentence for each line of a file, whatever stray separators it holds."""
    return map(clean_sentence, read_lines(path, encoding))


def clean_sentence(line: str) -> str:
    # A byte order mark starts a line wherever two files were joined with `cat`.
    return _SEPARATORS.sub(" ", line.lstrip("\ufeff")).replace("\n", " ").strip()


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Stream a file's lines without their ends. Compression and UTF-16 are told by content.

    `encoding` is --encoding's value, or None for a file that is always UTF-8.
    """
    number = 0
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if path == STANDARD_STREAM else path.open("rb")
            text = stack.enter_context(
                _as_text(stack.enter_context(file), path, encoding or "utf-8")
            )
            while line := text.readline(MAX_LINE_CHARACTERS + 2):
                number += 1
                line = line.rstrip("\r\n")
                if _UNDECODED_BYTE.search(line):
                    raise _wrong_encoding(f"{path}, line {number}", encoding)
                if len(line) > MAX_LINE_CHARACTERS:
                    raise DataError(
                        f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters. "
                        "The file should hold one sentence a line."
                    )
                yield line
    except UnicodeError:
        raise _wrong_encoding(f"{path}, after line {number}", encoding) from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise DataError(f"Cannot read {path}: {cause}.") from None


def in_chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def _as_text(file: Any, path: Path, encoding: str) -> io.TextIOWrapper:
    stream = io.BufferedReader(file.raw, _HEAD_BYTES)
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, stream.peek()):
            stream = io.BufferedReader(decompress(stream), _HEAD_BYTES)
            break
    head = stream.peek()
    encoding = next((e for mark, e in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), encoding)
    sample = head.decode(encoding, errors="ignore")
    if sample.count("\0") > max(3, len(sample) // 10):
        raise DataError(
            f"{path} is not a text file: it is full of NUL bytes. "
            "If it is UTF-16 without a byte order mark, pass --encoding utf-16-le."
        )
    # A lone CR ends a line only in a file that has no other line ends.
    newline = "\r" if "\r" in sample and "\n" not in sample else "\n"
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline=newline)


def _wrong_encoding(where: str, encoding: str | None) -> DataError:
    flag = ", or name its encoding with --encoding (cp1252, for example)" if encoding else ""
    return DataError(f"{where}: not valid {encoding or 'utf-8'}. Convert the file to UTF-8{flag}.")
