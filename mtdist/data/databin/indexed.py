"""This module reads and writes one side of a split: an `.idx` file and a `.bin` file."""

import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtdist.data.corpus import Indices, Sentences
from mtdist.data.databin.index_formats import (
    LENGTH,
    DamagedIndexError,
    TokenCoding,
    iter_chunks,
    read_index,
    write_index,
)
from mtdist.errors import DataError
from mtdist.text.dictionary import EOS

_LENGTH_CHUNK_BYTES = 2**20


class Block(NamedTuple):
    """A block holds several sentences as one flat array of ids, with each sentence's length."""

    ids: NDArray[np.int32]
    lengths: NDArray[np.int32]


def write_indexed(prefix: Path, blocks: Iterable[Block], coding: TokenCoding) -> None:
    """Write sentences as they come, holding one block at a time."""
    with open_indexed(prefix, coding) as write:
        for block in blocks:
            write(block)


@contextmanager
def open_indexed(prefix: Path, coding: TokenCoding) -> Iterator[Callable[[Block], None]]:
    """Yield a function that appends a block of sentences. The index is written at the end."""
    index_path, tokens_path = locate_indexed_files(prefix)
    # An index starts with its sentence count, so the lengths wait on disk until that is known.
    with tempfile.TemporaryFile(dir=prefix.parent) as lengths_file:
        with tokens_path.open("wb") as tokens:

            def write(block: Block) -> None:
                tokens.write((block.ids + coding.first_id).astype(coding.type).tobytes())
                lengths_file.write(block.lengths.astype(LENGTH).tobytes())

            yield write

        def read_lengths() -> Iterator[NDArray[Any]]:
            lengths_file.seek(0)
            while chunk := lengths_file.read(_LENGTH_CHUNK_BYTES):
                yield np.frombuffer(chunk, LENGTH)

        with index_path.open("wb") as index:
            write_index(index, coding, lengths_file.tell() // LENGTH.itemsize, read_lengths)


class IndexedSentences(Sentences):
    """This sequence memory-maps `prefix.idx` and `prefix.bin`, and checks them when it opens."""

    def __init__(self, prefix: Path, dictionary_size: int, eos: int = EOS) -> None:
        self._eos = eos
        self.prefix = prefix
        self.files = locate_indexed_files(prefix)
        self._versions = [*map(_read_version, self.files)]
        index_file, tokens = map(_memory_map, self.files)
        try:
            index = read_index(index_file)
        except DamagedIndexError as error:
            raise self._explain_damage(str(error)) from None
        self.lengths, self._offsets, coding = index.lengths, index.offsets, index.coding
        if len(tokens) != (described := index.token_count * coding.type.itemsize):
            raise self._explain_damage(
                f"the .bin has {len(tokens)} bytes, but the .idx describes {described}"
            )
        self._tokens = tokens.view(coding.type)
        self._first_id, self._offset_unit = coding.first_id, coding.offset_unit
        self._dictionary_size = dictionary_size
        self.checksum = self._check_ids(dictionary_size)
        self._check_sentence_ends()

    def __getitem__(self, index: int) -> Indices:  # type: ignore[override]
        start = int(self._offsets[index]) // self._offset_unit
        ids = self._tokens[start : start + int(self.lengths[index])].astype(np.int64)
        return ids - self._first_id if self._first_id else ids

    def iter_id_chunks(self) -> Iterator[NDArray[Any]]:
        return (tokens - self._first_id for tokens in iter_chunks(self._tokens))

    def require_unchanged(self) -> None:
        """Raise if the mapped files now hold other sentences, as after `cp` over them.

        A file that was renamed over or deleted does no harm, since the mapping keeps the old one.
        """
        versions = [*map(_read_version, self.files)]
        pairs = zip(self._versions, versions, strict=True)
        if not any(old and new and old.inode == new.inode and old != new for old, new in pairs):
            return
        with suppress(DataError):  # `touch`, a link or a copy of the same data changes only times
            reopened = IndexedSentences(self.prefix, self._dictionary_size, self._eos)
            if reopened.checksum == self.checksum:
                self._versions = versions
                return
        raise DataError(
            f"The data {self.prefix} has changed since the run started: its files were "
            "overwritten.\nNothing was computed from the new data. Give every node the same data, "
            "and run the same command again."
        )

    def _check_ids(self, dictionary_size: int) -> int:
        """Check that every id is in the dictionary, and return the checksum."""
        checksum = zlib.crc32(self.lengths.data)
        mmap_type = TokenCoding.choose("mmap", dictionary_size).type
        for tokens in iter_chunks(self._tokens):
            lowest, highest = (int(n) - self._first_id for n in (tokens.min(), tokens.max()))
            if lowest < 0 or highest >= dictionary_size:
                raise DataError(
                    f"{self.files[1]} holds ids from {lowest} to {highest}, but its dictionary "
                    f"has {dictionary_size} entries. The file is damaged, or was made with "
                    "another dictionary."
                )
            if self._first_id:  # the same text has the same checksum in both formats
                tokens = (tokens - self._first_id).astype(mmap_type)
            checksum = zlib.crc32(tokens.data, checksum)
        return checksum

    def _check_sentence_ends(self) -> None:
        """Refuse a `.bin` that has the right size, but is zeroed, shifted or another split's."""
        for offsets, lengths in zip(
            iter_chunks(self._offsets), iter_chunks(self.lengths), strict=True
        ):
            last_ids = self._tokens[offsets // self._offset_unit + lengths - 1]
            if (last_ids != self._eos + self._first_id).any():
                raise self._explain_damage(
                    "the sentences in the .bin do not end where the .idx says"
                )

    def _explain_damage(self, detail: str) -> DataError:
        return DataError(f"{self.prefix} is damaged: {detail}. Copy or preprocess it again.")


def locate_indexed_files(prefix: Path) -> tuple[Path, Path]:
    """Return the paths of the `.idx` file and the `.bin` file."""
    return prefix.with_name(prefix.name + ".idx"), prefix.with_name(prefix.name + ".bin")


class _FileVersion(NamedTuple):
    """These fields of a file's status show whether the file was overwritten."""

    inode: int
    size: int
    changed_at: int


def _read_version(path: Path) -> _FileVersion | None:
    try:
        status = path.stat()
    except OSError:
        return None
    # Unlike the time of modification, `cp -p` and rsync cannot set this one back.
    return _FileVersion(status.st_ino, status.st_size, status.st_ctime_ns)


def _memory_map(path: Path) -> NDArray[np.uint8]:
    try:
        if path.stat().st_size == 0:  # mmap refuses an empty file
            return np.empty(0, np.uint8)
        return np.asarray(np.memmap(path, np.uint8, mode="r"))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
