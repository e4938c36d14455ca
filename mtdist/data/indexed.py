"""One language of one split: fairseq's mmap pair of `.idx` and `.bin` files."""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtdist.errors import DataError

Indices = NDArray[np.int64]

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQ")  # magic, version, type code, sentence count
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_LENGTH, _OFFSET = np.dtype("<i4"), np.dtype("<i8")
_CHUNK = 2**18  # items held at once by a pass over a whole file


def write_indexed(
    prefix: Path, chunks: Iterable[Sequence[Sequence[int]]], dictionary_size: int
) -> None:
    """Write sentences of ids as they come, holding one chunk at a time."""
    type_code = 8 if dictionary_size < 65500 else 9  # fairseq's threshold
    token_type = np.dtype(_TOKEN_TYPES[type_code])
    count = 0
    with index_path(prefix).open("w+b") as index, _tokens_path(prefix).open("wb") as tokens:
        index.seek(_HEADER.size)
        for chunk in chunks:
            tokens.write(np.fromiter(chain.from_iterable(chunk), token_type).tobytes())
            index.write(np.fromiter(map(len, chunk), _LENGTH).tobytes())
            count += len(chunk)

        # Offsets follow all the lengths, so they are summed from the lengths on disk.
        offset = 0
        for first in range(0, count, _CHUNK):
            index.seek(_HEADER.size + first * _LENGTH.itemsize)
            raw = index.read(min(_CHUNK, count - first) * _LENGTH.itemsize)
            sizes = np.frombuffer(raw, _LENGTH).astype(_OFFSET) * token_type.itemsize
            index.seek(0, 2)
            index.write((offset + np.cumsum(sizes) - sizes).astype(_OFFSET).tobytes())
            offset += int(sizes.sum())
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, _VERSION, type_code, count))


class IndexedSentences:
    """Memory-mapped sentences of ids, each ending with the end-of-sentence id."""

    def __init__(self, prefix: Path, dictionary_size: int) -> None:
        self.prefix = prefix
        self.files = (index_path(prefix), _tokens_path(prefix))
        index, tokens = map(_map, self.files)
        token_type, count = self._read_header(index)
        lengths_end = _HEADER.size + count * _LENGTH.itemsize
        if len(index) != lengths_end + count * _OFFSET.itemsize:
            raise self._damaged(f"the .idx has the wrong size for its {count} sentences")
        self.lengths: NDArray[np.int32] = index[_HEADER.size : lengths_end].view(_LENGTH)
        self._offsets = index[lengths_end:].view(_OFFSET)
        self._check_layout(token_type.itemsize, len(tokens))
        self._tokens = tokens.view(token_type)
        self.checksum = self._scan(dictionary_size)
        """Of the ids and lengths, so that nodes can tell whether they hold the same data."""

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Indices:
        start = int(self._offsets[index]) // self._tokens.itemsize
        return self._tokens[start : start + int(self.lengths[index])].astype(np.int64)

    def _read_header(self, index: NDArray[np.uint8]) -> tuple[np.dtype[Any], int]:
        head = index[: _HEADER.size].tobytes()
        if head.startswith(b"TNTIDX"):
            raise DataError(
                f"{index_path(self.prefix)} is in fairseq's older lazy format, which mtdist does "
                "not read. Preprocess the text again."
            )
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise self._damaged("the .idx is not an index file")
        _, version, type_code, count = _HEADER.unpack(head)
        if version != _VERSION or type_code not in _TOKEN_TYPES:
            raise self._damaged(f"the .idx has version {version} and type code {type_code}")
        return np.dtype(_TOKEN_TYPES[type_code]), count

    def _check_layout(self, token_bytes: int, file_bytes: int) -> None:
        end = 0
        for lengths, offsets in zip(_chunks(self.lengths), _chunks(self._offsets), strict=True):
            sizes = lengths.astype(np.int64) * token_bytes
            if lengths.min() < 1 or not np.array_equal(offsets, end + np.cumsum(sizes) - sizes):
                raise self._damaged("the lengths and offsets in the .idx disagree")
            end += int(sizes.sum())
        if end != file_bytes:
            raise self._damaged(f"the .bin has {file_bytes} bytes, but the .idx describes {end}")

    def _scan(self, dictionary_size: int) -> int:
        checksum = zlib.crc32(self.lengths.data)
        for tokens in _chunks(self._tokens):
            if tokens.min() < 0 or tokens.max() >= dictionary_size:
                raise DataError(
                    f"{_tokens_path(self.prefix)} holds ids from {tokens.min()} to {tokens.max()}, "
                    f"but its dictionary has {dictionary_size} entries. The file is damaged, or "
                    "was made with another dictionary."
                )
            checksum = zlib.crc32(tokens.data, checksum)
        return checksum

    def _damaged(self, detail: str) -> DataError:
        return DataError(f"{self.prefix} is damaged: {detail}. Copy or preprocess it again.")


def index_path(prefix: Path) -> Path:
    return prefix.with_name(prefix.name + ".idx")


def _tokens_path(prefix: Path) -> Path:
    return prefix.with_name(prefix.name + ".bin")


def _map(path: Path) -> NDArray[np.uint8]:
    try:
        if path.stat().st_size == 0:  # mmap refuses an empty file
            return np.empty(0, np.uint8)
        return np.asarray(np.memmap(path, np.uint8, mode="r"))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def _chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (array[start : start + _CHUNK] for start in range(0, len(array), _CHUNK))
