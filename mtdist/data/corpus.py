"""This module defines parallel corpora of token ids, whatever format they are stored in."""

import zlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtdist.text.tokenizer import LanguagePair, Tokenizer

Indices = NDArray[np.int64]


class Digest(NamedTuple):
    """A digest holds two hashes of the same data.

    A node that knows either hash is admitted, and can then be told how its data differs.
    """

    of_text: bytes
    """A hash of the text, which depends neither on the ids nor on where words were split."""
    of_ids: bytes
    """A hash of the stored ids, which stays the same even if the dictionary is wrong."""


class Sentences(Sequence[Indices]):
    """This sequence holds one side of a corpus as ids. Each sentence ends with the EOS id.

    A subclass sets `lengths` and `checksum`, and implements `__getitem__`.
    """

    lengths: NDArray[np.int32]
    """The number of ids in each sentence, [sentences]."""
    checksum: int
    """A CRC-32 of the ids and lengths, by which nodes tell whether they hold the same data."""

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def parts(self) -> Sequence["Sentences"]:
        """The separately stored sets that these sentences consist of, each listed once."""
        return (self,)

    def take(self, indices: Indices) -> list[Indices]:
        """Return the sentences at `indices`, after checking that the stored data is unchanged."""
        self.require_unchanged()
        sentences = [self[index] for index in indices]
        self.require_unchanged()
        return sentences

    def prefetch(self, indices: Indices) -> None:
        """Begin to load the sentences that will be taken next, if loading takes time."""

    def iter_id_chunks(self) -> Iterator[Indices]:
        """Yield the ids of all sentences in order, a bounded number at a time."""
        return (self[index] for index in range(len(self)))

    def require_unchanged(self) -> None:
        """Raise a DataError if the stored sentences were overwritten after they were opened."""


class ConcatenatedSentences(Sentences):
    """This sequence joins several parts in turn. A part that is listed twice is read twice."""

    def __init__(self, parts: Sequence[Sentences]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts[:-1]))]
        self.lengths = np.concatenate([part.lengths for part in parts])
        self.checksum = zlib.crc32(b"".join(part.checksum.to_bytes(4) for part in parts))

    @property
    def parts(self) -> Sequence[Sentences]:
        return list(dict.fromkeys(self._parts))

    def __getitem__(self, index: int) -> Indices:  # type: ignore[override]
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]

    def require_unchanged(self) -> None:
        for part in self.parts:
            part.require_unchanged()


class FramedSentences(Sentences):
    """This sequence puts the same ids, such as a tag or a prompt, around each stored sentence.

    The suffix goes before the sentence's EOS id.
    """

    def __init__(
        self, stored: Sentences, prefix: Sequence[int], suffix: Sequence[int] = ()
    ) -> None:
        self._stored = stored
        self._prefix, self._suffix = (np.array(ids, np.int64) for ids in (prefix, suffix))
        self.lengths = stored.lengths + np.int32(len(prefix) + len(suffix))
        self.checksum = zlib.crc32(np.array([*prefix, *suffix], "<i8").tobytes(), stored.checksum)

    def __getitem__(self, index: int) -> Indices:  # type: ignore[override]
        ids = self._stored[index]
        return np.concatenate([self._prefix, ids[:-1], self._suffix, ids[-1:]])

    def require_unchanged(self) -> None:
        self._stored.require_unchanged()


class SentencesInMemory(Sentences):
    """This sequence holds a few sentences, such as those of a validation set."""

    def __init__(self, sentences: Sequence[Sequence[int]]) -> None:
        self._sentences = [np.array(ids, "<i8") for ids in sentences]
        self.lengths = np.array([len(ids) for ids in sentences], np.int32)
        self.checksum = zlib.crc32(b"".join(ids.tobytes() for ids in self._sentences))

    def __getitem__(self, index: int) -> Indices:  # type: ignore[override]
        return self._sentences[index]


class RawText(NamedTuple):
    """This tuple holds a validation or test corpus as the user wrote it, with a line per pair."""

    sources: Sequence[str]
    references: Sequence[str]
    is_seen: NDArray[np.bool_]
    """Whether each source also stands in the training text, [pairs]."""


class CorpusPart(NamedTuple):
    """This tuple describes one of the sets of pairs that a corpus joins, such as `train1`."""

    name: str
    languages: LanguagePair
    size: int
    """The number of pairs, before any upsampling."""
    location: str
    """Where the part is stored, for the log."""
    repeats: float = 1.0
    """The number of times that an epoch reads each pair, on average."""


@dataclass(frozen=True)
class ParallelCorpus:
    """A corpus holds sentence pairs as ids. Target sentence n translates source sentence n."""

    name: str
    source: Sentences
    target: Sentences
    parts: tuple[CorpusPart, ...] = ()
    location: str = ""
    """Where the corpus is stored, for messages."""
    text: RawText | None = None
    """The text of a validation or test corpus, if the run was given text. Such a corpus has one
    part for each language pair."""

    def __len__(self) -> int:
        return len(self.source)

    def take(self, pairs: Indices) -> tuple[list[Indices], list[Indices]]:
        """Return the source sentences and the target sentences of these pairs."""
        return self.source.take(pairs), self.target.take(pairs)

    @property
    def fingerprint(self) -> str:
        """A summary that changes when the ids do. Checkpoints store it, so its form is fixed."""
        words = [
            f"{len(self)} pairs, checksum {self.source.checksum:08x}{self.target.checksum:08x}"
        ]
        if self.is_mixture:
            words.append(
                f"mixture {zlib.crc32(repr([p.repeats for p in self.parts]).encode()):08x}"
            )
        if self.text and self.text.is_seen.any():
            words.append(f"seen {zlib.crc32(self.text.is_seen.tobytes()):08x}")
        return ", ".join(words)

    @property
    def is_mixture(self) -> bool:
        """Whether an epoch reads some parts more or less often than once."""
        return any(part.repeats != 1 for part in self.parts)


class Dataset(ABC):
    """A dataset opens a run's corpora and tokenizer. Each storage format has one subclass.

    The training data may consist of several shards, of which each epoch reads one.
    """

    tokenizer: Tokenizer
    shard_locations: Sequence[str]
    """Where each shard is stored, for messages. The first also has the validation corpora."""

    @abstractmethod
    def open_training_corpus(self, shard: int) -> ParallelCorpus:
        """Return the training pairs of one shard. Shards count from 0."""

    @abstractmethod
    def open_validation_corpora(self) -> list[ParallelCorpus]:
        """Return the corpora to validate on. The first decides which checkpoint is best."""

    def open_test_corpora(self) -> list[ParallelCorpus]:
        """Return the corpora on which the best checkpoint is scored when the run ends."""
        return []

    @abstractmethod
    def list_opened_files(self) -> list[list[Path]]:
        """Return the files that were read in each folder, which `mtdist join` sends to a node."""

    @abstractmethod
    def compute_digests(self, corpus: ParallelCorpus) -> list[Digest]:
        """Return the secret hashes of a training corpus, by which nodes admit each other."""
