"""This module turns a user's file into a stream of text, or explains why it cannot."""

import codecs
import io
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from mtdist.errors import DataError
from mtdist.terminal import show_progress_bar

STANDARD_STREAM = Path("-")
COMPRESSORS = {".gz": "gzip", ".xz": "xz", ".bz2": "bzip2", ".zst": "zstd"}

_READ_BYTES = 2**18
_ARCHIVES = {"zip": rb"PK\x03\x04", "tar": rb"(?s).{257}ustar(\0|  \0)"}
_CONTROLS = re.compile("[\0-\x08\x0e-\x1a]")


class LineError(Exception):
    """The line after the last complete one is faulty. The caller knows its number."""


class _Source(NamedTuple):
    """This tuple holds what a message needs to know about the file that is being read."""

    path: Path
    is_compressed: bool

    def format_iconv_command(self, encoding: str) -> str:
        """Return a command that converts this one file to UTF-8, and leaves it alone on failure."""
        path, iconv = self.path, f"iconv -f {encoding} -t utf-8"
        program = COMPRESSORS.get(path.suffix) if self.is_compressed else ""
        if program is None or path == STANDARD_STREAM or not path.is_file():
            return f"{'(unpack it)' if self.is_compressed else '...'} | {iconv} | mtdist ..."
        name = f"./{path}" if str(path).startswith("-") else str(path)
        old, new = shlex.quote(name), shlex.quote(f"{name}.utf8")
        if program:
            unpack = f"{program} -t < {old} && {program} -dc < {old}"
            return f"{unpack} | {iconv} > {new} && {program} < {new} > {old} && rm {new}"
        return f"{iconv} < {old} > {new} && mv {new} {old}"


def read_text(path: Path, encoding: str | None, activity: str) -> Iterator[str]:
    """Yield a file's text in pieces, decompressed and decoded. A pipe's text is not held back.

    A byte order mark overrides `encoding`. An `activity` names a progress bar.
    """
    with _open_chunks(path, activity) as (chunks, source):
        yield from _decode(chunks, encoding or "utf-8", source)


def read_bytes(path: Path, activity: str) -> Iterator[bytes]:
    """Yield a file's decompressed bytes in pieces, for a format that declares its own encoding."""
    with _open_chunks(path, activity) as (chunks, _):
        yield from chunks


@contextmanager
def open_seekable(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open a file for random access. A compressed one is unpacked into a temporary file."""
    is_compressed = strip_compression(path) != path
    with ExitStack() as stack:
        with _explain_read_errors(path):
            file = stack.enter_context(TemporaryFile() if is_compressed else path.open("rb"))  # noqa: SIM115
            if is_compressed:
                file.writelines(read_bytes(path, "unpacking"))
                file.seek(0)
        yield file


def strip_compression(path: Path) -> Path:
    """Return the path without a suffix such as .gz."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSORS else path


@contextmanager
def _open_chunks(path: Path, activity: str) -> Iterator[tuple[Iterator[bytes], _Source]]:
    from xopen import xopen  # here, so that `--help` stays quick

    if path == STANDARD_STREAM and sys.stdin is None:
        raise DataError("Standard input is closed. Name a file to read, or pipe the text in.")
    with (
        _explain_read_errors(path),
        nullcontext(sys.stdin) if path == STANDARD_STREAM else path.open("rb") as named,
        # Given a file without a name, xopen goes by the content alone.
        io.BufferedReader(io.FileIO(named.fileno(), closefd=False), _READ_BYTES) as file,
    ):
        if not file.peek(1):  # reading on would make a terminal wait for a second Ctrl-D
            yield iter(()), _Source(path, is_compressed=False)
            return
        # pzstd's files start with a frame that xopen does not recognise.
        stream: Any = xopen(file, "rb", threads=0, format="zst" if path.suffix == ".zst" else None)
        read = stream.read if file.seekable() else stream.read1  # a pipe gives what has arrived
        chunks = iter(lambda: read(_READ_BYTES), b"")
        if activity and file.seekable():
            chunks = _show_progress(chunks, file, f"{activity} {path.name}")
        yield chunks, _Source(path, stream is not file)


def _decode(chunks: Iterator[bytes], encoding: str, source: _Source) -> Iterator[str]:
    from bs4.dammit import EncodingDetector

    # The library sees UTF-16's mark only if two more bytes follow it.
    padded, marked = EncodingDetector.strip_byte_order_mark(next(chunks, b"") + b"  ")
    head, codec, is_ascii = padded[:-2], marked or encoding, not marked
    _require_text(head, codec, source)
    try:
        for text in codecs.iterdecode(chain([head], chunks), codec):
            is_ascii &= text.isascii()
            yield text
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            yield (text := error.object[: error.start].decode(codec, "ignore"))
            # Another encoding can look like UTF-8 for a few bytes, but hardly for a whole line.
            is_ascii &= text.rpartition("\n")[0].isascii()
        raise LineError(f"not valid {codec}. {_suggest_remedy(source, codec, is_ascii)}") from None


@contextmanager
def _explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (DataError, LineError, ImportError, MemoryError):
        raise
    except Exception as error:  # each of xopen's decompressors has its own error class
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise DataError(f"Cannot read {path}: {cause}.") from None


def _show_progress(chunks: Iterator[bytes], file: io.IOBase, description: str) -> Iterator[bytes]:
    """Follow the position in the stored file, whose size is known even if it is compressed."""
    with show_progress_bar(description, os.fstat(file.fileno()).st_size) as advance:
        shown = 0
        for chunk in chunks:
            advance(file.tell() - shown)
            shown = file.tell()
            yield chunk


def _require_text(head: bytes, codec: str, source: _Source) -> None:
    for kind, magic in _ARCHIVES.items():
        if re.match(magic, head):
            raise DataError(
                f"{source.path} is not a text file, but a {kind} archive. Unpack it first."
            )
    # Random bytes are one twelfth control characters. Short text may have a few strays.
    sample = head.decode(codec, "ignore")
    controls = len(_CONTROLS.findall(sample))
    if controls > max(3, len(sample) // 4) or controls > max(16, len(sample) // 20):
        raise DataError(
            f"{source.path} is not a text file: it is full of NUL or control bytes. If it is "
            "UTF-16 without a byte order mark, convert it:\n"
            + source.format_iconv_command("utf-16le")
        )


def _suggest_remedy(source: _Source, codec: str, is_ascii_so_far: bool) -> str:
    if codec == "utf-8" and is_ascii_so_far:
        return (
            "Convert the file to UTF-8. If its encoding is cp1252, for example:\n"
            + source.format_iconv_command("cp1252")
        )
    if codec.startswith("utf-"):
        return (
            "The text before it is valid, and converting the whole file would garble that. Mend "
            "this line, or convert the part that it came from with iconv."
        )
    return "--encoding applies to every text file. Convert each to UTF-8 with iconv, and drop it."
