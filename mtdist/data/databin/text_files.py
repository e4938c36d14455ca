"""This module turns a text file into ids in one pass, a block of lines at a time.

For speed, each symbol first gets a temporary code in order of appearance, and a table then maps the
codes to ids. Python code thus runs for each block and each new symbol, not for each token.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, count, islice
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtdist.data.databin.given_texts import GivenText
from mtdist.data.process_pool import map_in_order
from mtdist.text.lines import clean_sentence, split_into_lines, split_into_words
from mtdist.text.pipeline import Segmenter

Ids = NDArray[np.int32]
EncodeSymbols = Callable[[list[str]], Ids]

LINE_END = "\0"
"""The symbol after each sentence. The text itself never holds it once it has been read."""

_MAX_WORKER_SYMBOLS = 2**19
_HEAD_LINES = 200


class TextFile:
    """This class reads a file's sentences, and splits them by `segmenter` or else at spaces."""

    def __init__(self, text: GivenText, segmenter: Segmenter | None) -> None:
        self.path, self._text, self.segmenter = text.path, text, segmenter
        self.head: list[str] = []
        """The first sentences, once the file has been read."""

    @property
    def is_segmented(self) -> bool:
        """Whether most of the first sentences are already in the segmenter's subwords."""
        segmented = sum(map(self.segmenter.is_segmented, self.head)) if self.segmenter else 0
        return segmented > sum(map(bool, self.head)) / 2

    def encode_blocks(self, encode: EncodeSymbols, workers: int) -> Generator[Ids, None, None]:
        """Yield the ids of whole sentences. `encode` gets new symbols only, and not each token."""
        tables: dict[int, Ids] = defaultdict(lambda: np.empty(0, np.int32))
        workers = min(workers, os.cpu_count() or 1)
        for worker, block in map_in_order(_BlockCoder(self), self._read_blocks(), workers):
            known = tables[worker][: block.first_new_code]
            tables[worker] = np.concatenate([known, encode(block.new_symbols)])
            yield tables[worker][block.codes]

    def _read_blocks(self) -> Iterator[str]:
        for block in self._text.read_blocks("splitting"):
            if missing := _HEAD_LINES - len(self.head):  # a pipe's blocks may be short
                self.head += map(clean_sentence, split_into_lines(block)[:missing])
            yield block


class CountedText:
    """This class counts a text file's symbols before there is a dictionary to encode them with.

    With a `scratch_file`, the coded sentences are kept there, so that the text is split only once.
    """

    def __init__(self, file: TextFile, scratch_file: IO[bytes] | None) -> None:
        self.file, self._scratch_file = file, scratch_file
        self._codes: dict[str, int] = defaultdict(count().__next__)
        self._block_count = 0

    def count(self, workers: int) -> dict[str, int]:
        """Read the file, and return how often each symbol occurs."""
        codes, counts = self._codes, np.zeros(0, np.int64)
        with closing(self.file.encode_blocks(partial(_look_up, codes), workers)) as blocks:
            for block in blocks:
                if len(counts) < len(codes):
                    counts = np.pad(counts, (0, len(codes)))
                np.add.at(counts, block, 1)
                if self._scratch_file:
                    np.save(self._scratch_file, block.astype(np.min_scalar_type(len(codes))))
                    self._block_count += 1
        return {s: n for s, n in zip(codes, counts.tolist(), strict=False) if s != LINE_END}

    def encode_blocks(self, encode: EncodeSymbols) -> Generator[Ids, None, None]:
        """Yield the ids of whole sentences from the scratch file, after `count` has filled it."""
        assert self._scratch_file
        table = encode(list(self._codes))
        self._scratch_file.seek(0)
        for _ in range(self._block_count):
            yield table[np.load(self._scratch_file)]


class _CodedBlock(NamedTuple):
    """This tuple holds a block's temporary codes, and the symbols that first occur in the block."""

    codes: Ids
    first_new_code: int
    new_symbols: list[str]


class _BlockCoder:
    """This class turns blocks of lines into codes, so that a worker sends each symbol once."""

    def __init__(self, file: TextFile) -> None:
        self._segmenter = file.segmenter
        self._codes: dict[str, int] = {}

    def __call__(self, block: str) -> _CodedBlock:
        if not 0 < len(self._codes) < _MAX_WORKER_SYMBOLS:
            self._codes = defaultdict(count().__next__)
        known = len(self._codes)
        codes = _look_up(self._codes, self._split(block))
        new_symbols = list(islice(reversed(self._codes), len(self._codes) - known))
        return _CodedBlock(codes, known, new_symbols[::-1])

    def _split(self, block: str) -> Iterable[str]:
        if not self._segmenter:
            return split_into_words(block, LINE_END)
        sentences = self._segmenter.split(
            [clean_sentence(line) for line in split_into_lines(block)]
        )
        for pieces in sentences:
            pieces.append(LINE_END)
        return chain.from_iterable(sentences)


def _look_up(codes: dict[str, int], symbols: Iterable[str]) -> Ids:
    return np.fromiter(map(codes.__getitem__, symbols), np.int32)
