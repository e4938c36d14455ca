"""This module finds the pairs that are left out of training, and the reason for each."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mtdist.data.prepared.spool import SpooledCorpus

Verdicts = NDArray[np.uint8]
"""The `Verdict` on each pair of a corpus, [pairs]."""


class Verdict(enum.IntEnum):
    """A verdict says whether a pair is kept, or why it is left out."""

    KEPT = 0
    MISSING_SIDE = enum.auto()
    DUPLICATE = enum.auto()
    UNTRANSLATED = enum.auto()
    UNEQUAL_LENGTHS = enum.auto()

    @property
    def description(self) -> str:
        """The words for this verdict in the log and in the list of pairs that were left out."""
        return self.name.lower().replace("_", " ")


def judge_pairs(corpora: Sequence[SpooledCorpus], *, keeps_all: bool) -> list[Verdicts]:
    """Return the verdicts for each corpus. With `keeps_all`, only a missing side counts."""
    result = []
    for corpus in corpora:
        verdicts = np.zeros(len(corpus), np.uint8)
        if not keeps_all:
            keys = corpus.source.hashes * np.uint64(3) + corpus.target.hashes
            verdicts[:] = Verdict.DUPLICATE
            verdicts[np.unique(keys, return_index=True)[1]] = Verdict.KEPT
        verdicts[(corpus.source.lengths == 0) | (corpus.target.lengths == 0)] = Verdict.MISSING_SIDE
        result.append(verdicts)
    return result
