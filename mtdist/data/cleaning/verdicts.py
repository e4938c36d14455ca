"""This module finds the pairs that are left out of training, and the reason for each."""

import enum
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mtdist.data.cleaning.copies import CopyJudge
from mtdist.data.cleaning.spool import Mask, SpooledCorpus
from mtdist.errors import DataError

Verdicts = NDArray[np.uint8]
"""The `Verdict` on each pair of a corpus, [pairs]."""

MAX_CHARACTERS = 5000
"""The limit on the length of a side."""
MAX_LENGTH_RATIO = 3
"""The limit on how much longer one side may be than is typical of its corpus."""
LENGTH_SLACK = 15
"""This many characters are added to both sides first, since short lines vary more."""

_SAMPLE_PAIRS = 10_000
_GROUPS = 16  # a step that needs several bytes for each pair takes one group at a time
_ASCII_RUN = re.compile(r"[!-~]{2,}")


class Verdict(enum.IntEnum):
    """A verdict says whether a pair is kept, or why it is left out. The first cause counts."""

    KEPT = 0
    MISSING_SIDE = enum.auto()
    DUPLICATE = enum.auto()
    TOO_LONG = enum.auto()
    UNTRANSLATED = enum.auto()
    LENGTH_RATIO = enum.auto()

    @property
    def description(self) -> str:
        """The words for this verdict in the log and in the list of pairs that were left out."""
        return self.name.lower().replace("_", " ")


def judge_pairs(corpora: Sequence[SpooledCorpus], *, keeps_all: bool) -> list[Verdicts]:
    """Return the verdicts for each corpus. With `keeps_all`, only a missing side counts."""
    result = [np.zeros(len(corpus), np.uint8) for corpus in corpora]
    for corpus, verdicts in zip(corpora, result, strict=True):
        verdicts[~corpus.has_both_sides] = Verdict.MISSING_SIDE
    if keeps_all:
        return result
    # The smaller corpus keeps a shared pair, since it is usually in-domain and has a weight.
    by_size = sorted(zip(corpora, result, strict=True), key=lambda item: len(item[0]))
    for languages in {corpus.origin.languages for corpus in corpora}:
        _mark_duplicates([item for item in by_size if item[0].origin.languages == languages])
    for corpus, verdicts in by_size:
        if Verdict.DUPLICATE in verdicts and Verdict.KEPT not in verdicts:
            raise DataError(
                f"Each {corpus.origin.languages} pair of {corpus.origin.path} is a duplicate: it "
                "is named twice, or other corpora hold all of it. Name each text once. To read one "
                "more often, give its entry in `corpora` a `weight`, or pass --no-cleaning."
            )
        is_long = np.maximum(corpus.source.lengths, corpus.target.lengths) > MAX_CHARACTERS
        verdicts[is_long & (verdicts == Verdict.KEPT)] = Verdict.TOO_LONG
        if corpus.origin.languages.is_speech:  # whose sources are no text to compare
            continue
        is_kept, is_copy = verdicts == Verdict.KEPT, corpus.source.hashes == corpus.target.hashes
        copies, others = is_kept & is_copy, is_kept & ~is_copy
        verdicts[_find_untranslated(corpus, copies, others)] = Verdict.UNTRANSLATED
        verdicts[_find_unequal_lengths(corpus, others)] = Verdict.LENGTH_RATIO
    return result


def _mark_duplicates(corpora: Sequence[tuple[SpooledCorpus, Verdicts]]) -> None:
    """Mark each pair that an earlier row or an earlier corpus has too."""
    # Equal pairs fall into the same group.
    groups = [corpus.source.hashes.astype(np.uint8) % _GROUPS for corpus, _ in corpora]
    for group in range(_GROUPS):
        members, keys = [], []
        for (corpus, verdicts), own in zip(corpora, groups, strict=True):
            members.append(pairs := np.flatnonzero((own == group) & (verdicts == Verdict.KEPT)))
            keys.append(corpus.source.hashes[pairs] * np.uint64(3) + corpus.target.hashes[pairs])
        ends = np.cumsum([len(pairs) for pairs in members])
        is_repeated = np.ones(ends[-1], bool)
        is_repeated[np.unique(np.concatenate(keys), return_index=True)[1]] = False
        parts = np.split(is_repeated, ends[:-1])
        for (_, verdicts), pairs, part in zip(corpora, members, parts, strict=True):
            verdicts[pairs[part]] = Verdict.DUPLICATE


def _find_untranslated(corpus: SpooledCorpus, copies: Mask, others: Mask) -> Mask:
    """Return those of the `copies` whose words the `others` show to need a translation."""
    result = copies.copy()
    if copies.any():
        judge = CopyJudge(corpus.sample_rows(others, _SAMPLE_PAIRS))
        answers = (judge.is_untranslated(source) for _, source, _ in corpus.read_rows(copies))
        result[copies] = np.fromiter(answers, bool)
    return result


def _find_unequal_lengths(corpus: SpooledCorpus, among: Mask) -> Mask:
    """Return the pairs whose lengths are far from the corpus's typical ratio."""
    result = among.copy()
    if not among.any():
        return result
    source, target = corpus.source.lengths[among], corpus.target.lengths[among]
    step = 1 + len(source) // _SAMPLE_PAIRS
    typical = float(np.median(target[::step] / source[::step]))
    groups = zip(np.array_split(source, _GROUPS), np.array_split(target, _GROUPS), strict=True)
    result[among] = np.concatenate([_are_unequal(*group, typical) for group in groups])
    # URLs and names are equally long on both sides, even if one script is far more compact.
    rows = corpus.read_rows(result)
    shared = np.fromiter((_count_shared_characters(*row[1:]) for row in rows), np.uint16)
    source, target = (side.lengths[result] - shared for side in (corpus.source, corpus.target))
    result[result.copy()] = _are_unequal(source, target, typical)
    return result


def _are_unequal(source: NDArray[np.integer], target: NDArray[np.integer], typical: float) -> Mask:
    """Compare lengths in characters of the side that typically needs more of them."""
    first = source * np.float32(max(1, typical)) + LENGTH_SLACK
    second = target * np.float32(max(1, 1 / typical)) + LENGTH_SLACK
    result: Mask = np.maximum(first, second) > MAX_LENGTH_RATIO * np.minimum(first, second)
    return result


def _count_shared_characters(source: str, target: str) -> int:
    return sum(map(len, set(_ASCII_RUN.findall(source)) & set(_ASCII_RUN.findall(target))))
