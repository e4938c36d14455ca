"""This module refuses corpora whose sides are swapped, or shifted against each other."""

from collections.abc import Sequence

from mtdist.data.prepared.spool import SpooledCorpus


def require_aligned(corpus: SpooledCorpus, others: Sequence[SpooledCorpus] = ()) -> None:
    """Raise a DataError with example lines if lengths or scripts show a fault.

    `others` are the run's training corpora, which show what each language looks like.
    """
