"""This module reads test sets, and finds the lines whose source stands in a training text."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from mtdist.audio.decoding import require_audio_libraries
from mtdist.data.cleaning.alignment import require_aligned
from mtdist.data.cleaning.spool import hash_sentences, spool_corpus
from mtdist.data.prepared.judging import MAX_PAIRS
from mtdist.data.readers.corpus import Row, TextCorpus
from mtdist.errors import DataError
from mtdist.terminal import show_progress_bar

_BLOCK_ROWS = 4096


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """An evaluation set is one direction of a test corpus. Only its rows with both sides count."""

    corpus: TextCorpus
    rows: list[Row]

    def __str__(self) -> str:
        return f"{self.corpus.path} {self.corpus.languages}"

    @cached_property
    def sources(self) -> list[str]:
        return self.select_scored(source for _, source, _ in self.rows)

    @cached_property
    def references(self) -> list[str]:
        return self.select_scored(reference for _, _, reference in self.rows)

    def select_scored(self, lines: Iterable[str]) -> list[str]:
        """Take one line for each row, and return those of the rows that have both sides."""
        return [line for line, (_, *sides) in zip(lines, self.rows, strict=True) if all(sides)]


def read_evaluation_set(corpus: TextCorpus, *, checks_alignment: bool) -> EvaluationSet:
    """Read a test set, and refuse one that is empty, too large or misaligned."""
    test_set = EvaluationSet(corpus, list(islice(corpus.read_rows(), MAX_PAIRS + 1)))
    if len(test_set.rows) > MAX_PAIRS:
        raise DataError(f"{test_set} has over {MAX_PAIRS:,} rows. Score on a part of it.")
    if not test_set.sources:
        raise DataError(f"{test_set} has no row with both sides, so there is nothing to score.")
    if corpus.languages.is_speech:
        require_audio_libraries()
    elif checks_alignment:
        in_memory = replace(corpus, read_rows=lambda: iter(test_set.rows))
        with tempfile.TemporaryDirectory() as folder:
            require_aligned(spool_corpus(in_memory, Path(folder, "pairs")))
    return test_set


def find_unseen_lines(
    test_sets: Sequence[EvaluationSet], training: Iterable[TextCorpus]
) -> dict[EvaluationSet, list[int]]:
    """Return the indices of each set's sources that the training text lacks."""
    hashes = {test_set: hash_sentences(test_set.sources).tolist() for test_set in test_sets}
    unseen = set[int]().union(*hashes.values())
    languages = {test_set.corpus.languages.source for test_set in test_sets}
    for corpus in training:
        for sentences in _read_sentences_in(languages, corpus):
            unseen.difference_update(hash_sentences(sentences).tolist())
    return {
        test_set: [index for index, value in enumerate(values) if value in unseen]
        for test_set, values in hashes.items()
    }


def _read_sentences_in(languages: set[str], corpus: TextCorpus) -> Iterator[list[str]]:
    """Yield the corpus's sentences in these languages, a block at a time."""
    sides = [side for side, language in enumerate(corpus.languages, 1) if language in languages]
    rows = corpus.read_rows()
    with show_progress_bar(f"reading {corpus.name}", None) as advance:
        while block := list(islice(rows, _BLOCK_ROWS)):
            yield [str(row[side]) for row in block for side in sides]
            advance(len(block))
