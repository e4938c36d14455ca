"""This module writes the cache entry that holds the training pairs as ids."""

import logging
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from mtdist.data.cleaning.spool import Hashes, SpooledCorpus, parse_lines
from mtdist.data.databin.index_formats import TokenCoding
from mtdist.data.databin.indexed import Block, open_indexed
from mtdist.data.prepared.held_out import Split
from mtdist.data.process_pool import count_cores, map_in_order
from mtdist.data.readers.corpus import Row
from mtdist.terminal import show_progress_bar
from mtdist.text.raw.noise import NoiseMaker
from mtdist.text.raw.placeholders import PLACEHOLDERS, has_placeholders
from mtdist.text.tokenizer import SIDES, Side, Tokenizer

logger = logging.getLogger(__name__)

_COUNTS_FILE, _HELD_OUT_FILE, _HASHES_FILE = "counts.json", "held_out.json", "sentences.npy"
# A run draws on a pool of noisy pairs. With this many, it sees each too rarely to memorise it.
_NOISY_PAIRS, _MAX_NOISY_COPIES = 100_000, 12
_NOISY_PAIRS_PER_BLOCK = 2000


@dataclass(frozen=True)
class PartCounts:
    """These counts describe the stored pairs of one corpus."""

    pairs: int
    target_tokens: int
    unknown_tokens: int
    noisy_pairs: int


class TokenIds:
    """This class reads the entry that `write_token_ids` wrote, apart from the ids themselves."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.counts_file = folder, folder / _COUNTS_FILE
        self.parts = TypeAdapter(list[PartCounts]).validate_json(self.counts_file.read_bytes())

    def read_held_out(self) -> list[list[Row]]:
        """Return the pairs that were held out from each corpus."""
        return TypeAdapter(list[list[Row]]).validate_json(
            (self.folder / _HELD_OUT_FILE).read_bytes()
        )

    def map_sentence_hashes(self) -> Hashes:
        """Return the sorted hashes of all sentences that a model may later be given as sources."""
        hashes: Hashes = np.load(self.folder / _HASHES_FILE, mmap_mode="r")
        return hashes


def locate_ids(folder: Path, index: int, side: Side, *, is_noisy: bool) -> Path:
    """Return the prefix of the files that hold one side of a corpus."""
    return folder / f"{'noise' if is_noisy else 'train'}{index}.{side}"


def write_token_ids(
    folder: Path,
    corpora: Sequence[SpooledCorpus],
    splits: Sequence[Split],
    tokenizer: Tokenizer,
    *,
    with_noise: bool,
) -> None:
    """Tokenize the training pairs on all cores, and `with_noise` a pool of noisy copies too."""
    sizes = [int(split.training.sum()) for split in splits]
    counts = []
    for index, (corpus, split, size) in enumerate(zip(corpora, splits, sizes, strict=True)):
        origin = corpus.origin
        logger.info(f"tokenizing {size:,} {origin.languages} pairs of {origin.path}")
        noisy = min(_MAX_NOISY_COPIES * size, math.ceil(_NOISY_PAIRS * size / sum(sizes)))
        noisy *= with_noise
        with show_progress_bar(f"tokenizing {origin.name}", size + noisy) as advance:
            writer = _PairWriter(folder, index, tokenizer, advance)
            tokens, unknowns = writer.write_clean(corpus.read_blocks(split.training))
            if noisy:
                writer.write_noisy(corpus.sample_rows(split.training, noisy), noisy)
        counts.append(PartCounts(size, tokens, unknowns, noisy))
    held_out = [list(c.read_rows(s.held_out)) for c, s in zip(corpora, splits, strict=True)]
    (folder / _COUNTS_FILE).write_bytes(TypeAdapter(list[PartCounts]).dump_json(counts))
    (folder / _HELD_OUT_FILE).write_bytes(TypeAdapter(list[list[Row]]).dump_json(held_out))
    np.save(folder / _HASHES_FILE, _collect_source_hashes(corpora, splits))


@dataclass(frozen=True)
class _PairWriter:
    """This class tokenizes blocks of pairs in other processes, and writes both sides."""

    folder: Path
    index: int
    tokenizer: Tokenizer
    advance: Callable[[int], None]

    def write_clean(self, blocks: Iterable[list[bytes]]) -> tuple[int, int]:
        """Write lines of a spooled corpus. Return the target's tokens, and both sides' unknowns."""

        def encode(lines: list[bytes]) -> tuple[Block, Block]:
            return self._encode([row[1:] for row in parse_lines(lines)])

        return self._write(map_in_order(encode, blocks, count_cores()), is_noisy=False)

    def write_noisy(self, rows: Sequence[Row], count: int) -> None:
        """Write `count` noisy copies, made from each of `rows` in turn."""
        sample = [source for _, source, _ in rows[:: 1 + len(rows) // 5000]]
        noise = NoiseMaker(sample, PLACEHOLDERS if has_placeholders(self.tokenizer) else ())

        def encode(start: int) -> tuple[Block, Block]:
            noise.seed(f"{self.index} {start}")  # so that the result is the same on any cores
            numbers = range(start, min(count, start + _NOISY_PAIRS_PER_BLOCK))
            return self._encode([noise.add_noise(*rows[n % len(rows)][1:]) for n in numbers])

        starts = range(0, count, _NOISY_PAIRS_PER_BLOCK)
        self._write(map_in_order(encode, starts, count_cores()), is_noisy=True)

    def _encode(self, pairs: Sequence[tuple[str, str]]) -> tuple[Block, Block]:
        sources, targets = zip(*pairs, strict=True)
        return _pack(self.tokenizer.encode(sources)), _pack(self.tokenizer.encode_targets(targets))

    def _write(
        self, results: Generator[tuple[int, tuple[Block, Block]], None, None], *, is_noisy: bool
    ) -> tuple[int, int]:
        tokenizer, tokens, unknowns = self.tokenizer, 0, 0
        prefixes = [locate_ids(self.folder, self.index, side, is_noisy=is_noisy) for side in SIDES]
        with (
            closing(results),
            open_indexed(prefixes[0], TokenCoding.choose("mmap", tokenizer.source_size)) as sources,
            open_indexed(prefixes[1], TokenCoding.choose("mmap", tokenizer.target_size)) as targets,
        ):
            for _, (source, target) in results:
                sources(source)
                targets(target)
                tokens += len(target.ids)
                unknowns += sum(
                    int((b.ids == tokenizer.special_ids.unk).sum()) for b in (source, target)
                )
                self.advance(len(target.lengths))
        return tokens, unknowns


def _pack(sentences: Sequence[Sequence[int]]) -> Block:
    lengths = np.fromiter(map(len, sentences), np.int32)
    return Block(np.fromiter(chain.from_iterable(sentences), np.int32), lengths)


def _collect_source_hashes(corpora: Sequence[SpooledCorpus], splits: Sequence[Split]) -> Hashes:
    source_languages = {corpus.origin.languages.source for corpus in corpora}
    hashes = np.concatenate(
        [
            side.hashes[split.training]
            for corpus, split in zip(corpora, splits, strict=True)
            for language, side in zip(
                corpus.origin.languages, (corpus.source, corpus.target), strict=True
            )
            if language in source_languages
        ]
    )
    hashes.sort()
    return hashes
