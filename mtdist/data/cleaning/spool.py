"""This module reads a corpus once, into a plain file and a few numbers for each pair.

All later passes read that file, which is faster than any user's format, and cannot change.
"""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtdist.data.cleaning.profile import SAMPLE_PAIRS, Profile, build_profile
from mtdist.data.process_pool import count_cores, map_in_order
from mtdist.data.readers.corpus import Row, TextCorpus

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

_BLOCK_BYTES = 2**19
_BLOCK_ROWS = 4096
_MAX_LENGTH = 2**16 - 1


class SideStats(NamedTuple):
    """These arrays describe one side of each pair, [pairs]."""

    hashes: Hashes
    lengths: NDArray[np.uint16]
    """The number of characters, capped at what the type can hold."""


@dataclass(frozen=True)
class SpooledCorpus:
    """A spooled corpus has one line for each pair, with tabs between the fields of its `Row`."""

    origin: TextCorpus
    file: Path
    source: SideStats
    target: SideStats

    def __len__(self) -> int:
        return len(self.source.hashes)

    @property
    def has_both_sides(self) -> Mask:
        return (self.source.lengths > 0) & (self.target.lengths > 0)

    @cached_property
    def profile(self) -> Profile:
        return build_profile(self.sample_rows(self.has_both_sides, SAMPLE_PAIRS))

    def read_blocks(self, chosen: Mask) -> Iterator[list[bytes]]:
        """Yield the lines of the chosen pairs, a bounded number at a time."""
        start, remaining = 0, np.count_nonzero(chosen)
        with self.file.open("rb") as file:
            while remaining and (lines := file.readlines(_BLOCK_BYTES)):
                indices = np.flatnonzero(chosen[start : start + len(lines)]).tolist()
                start, remaining = start + len(lines), remaining - len(indices)
                if indices:
                    yield [lines[index] for index in indices]

    def read_rows(self, chosen: Mask) -> Iterator[Row]:
        """Yield the chosen pairs in their order."""
        for block in self.read_blocks(chosen):
            yield from parse_lines(block)

    def sample_rows(self, among: Mask, count: int) -> list[Row]:
        """Return at most `count` random pairs in their order. The draw is always the same."""
        size = int(np.count_nonzero(among))
        is_drawn, chosen = np.zeros(size, bool), among.copy()
        is_drawn[np.random.default_rng(0).choice(size, min(count, size), replace=False)] = True
        chosen[among] = is_drawn
        return list(self.read_rows(chosen))

    def take_rows(self, indices: Sequence[int]) -> list[Row]:
        """Return the pairs at a few different indices, in the order given."""
        chosen = np.zeros(len(self), bool)
        chosen[list(indices)] = True
        rows = dict(zip(sorted(indices), self.read_rows(chosen), strict=True))
        return [rows[index] for index in indices]


def spool_corpus(corpus: TextCorpus, file: Path) -> SpooledCorpus:
    """Write the corpus to `file`, and measure its pairs on all cores."""
    columns = [bytearray() for _ in range(4)]  # which grow in place, unlike arrays
    with file.open("wb") as output:

        def write_blocks() -> Iterator[bytes]:
            rows = corpus.read_rows()
            while block := "".join(f"{n}\t{s}\t{t}\n" for n, s, t in islice(rows, _BLOCK_ROWS)):
                output.write(encoded := block.encode())
                yield encoded

        with closing(map_in_order(_measure_block, write_blocks(), count_cores())) as results:
            for _, arrays in results:
                for column, array in zip(columns, arrays, strict=True):
                    column += array.tobytes()
    source, target = (
        SideStats(np.frombuffer(hashes, "<u8"), np.frombuffer(lengths, np.uint16))
        for hashes, lengths in (columns[:2], columns[2:])
    )
    return SpooledCorpus(corpus, file, source, target)


def parse_lines(lines: Iterable[bytes]) -> Iterator[Row]:
    """Turn lines of a spooled corpus back into rows."""
    for line in lines:
        number, source, target = line[:-1].decode().split("\t")
        yield int(number), source, target


def hash_sentences(sentences: Iterable[str]) -> Hashes:
    """Return 64-bit hashes, which ignore the spacing and the way that accents are encoded."""
    plain = (" ".join(unicodedata.normalize("NFC", text).split()) for text in sentences)
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in plain)
    return np.frombuffer(b"".join(digests), "<u8")


def _measure_block(block: bytes) -> Sequence[NDArray[np.integer]]:
    fields = block.decode().replace("\n", "\t").split("\t")
    arrays: list[NDArray[np.integer]] = []
    for side in (fields[1::3], fields[2::3]):
        lengths = np.fromiter(map(len, side), np.int64).clip(max=_MAX_LENGTH)
        arrays += [hash_sentences(side), lengths.astype(np.uint16)]
    return arrays
