"""This module holds out validation pairs, so that they share no source with the training pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtdist.data.cleaning.spool import Hashes, Mask
from mtdist.data.prepared.survey import CleanedCorpus
from mtdist.errors import DataError


class Split(NamedTuple):
    """A split divides the kept pairs of one corpus. Some may be in neither part."""

    training: Mask
    held_out: Mask


def hold_out(corpora: Sequence[CleanedCorpus], count: int) -> list[Split]:
    """Hold out `count` pairs of each direction, and take their sources out of all training.

    The sources with the lowest hashes are chosen. So the choice ignores the order of the pairs,
    and when a corpus grows, no pair that was trained on moves into the held-out set.
    """
    held_out = [np.zeros(len(corpus.pairs), bool) for corpus in corpora]
    for languages in {corpus.pairs.origin.languages for corpus in corpora} if count else ():
        members = [n for n, c in enumerate(corpora) if c.pairs.origin.languages == languages]
        lowest = [
            _find_lowest(corpora[n].pairs.source.hashes[corpora[n].kept], count) for n in members
        ]
        wanted = _find_lowest(np.concatenate(lowest), count)
        for member in members:
            hashes = corpora[member].pairs.source.hashes
            candidates = np.flatnonzero(corpora[member].kept & contains(wanted, hashes))
            found, first = np.unique(hashes[candidates], return_index=True)
            held_out[member][candidates[first]] = True
            wanted = np.setdiff1d(wanted, found)
    held = [c.pairs.source.hashes[mask] for c, mask in zip(corpora, held_out, strict=True)]
    sources, splits = np.sort(np.concatenate(held)), []
    for corpus, mask in zip(corpora, held_out, strict=True):
        # As a target of the opposite direction, a source would give its translation away too.
        sides = (corpus.pairs.source, corpus.pairs.target)
        training = corpus.kept & ~np.logical_or(*(contains(sources, s.hashes) for s in sides))
        if not training.any():
            raise DataError(
                f"No pair of {corpus.pairs.origin.path} is left after {count:,} are held out. "
                "Lower --valid-size, or give a --valid-file."
            )
        splits.append(Split(training, mask))
    return splits


def contains(sorted_hashes: Hashes, hashes: Hashes) -> Mask:
    """Return whether each of `hashes` is among `sorted_hashes`. This takes little memory."""
    if not len(sorted_hashes):
        return np.zeros(len(hashes), bool)
    places = np.searchsorted(sorted_hashes, hashes)
    return np.equal(sorted_hashes.take(places, mode="clip"), hashes)


def _find_lowest(hashes: Hashes, count: int) -> Hashes:
    """Return the lowest `count` different hashes, sorted. `hashes` is sorted in place."""
    hashes.sort()
    return np.array(hashes[np.append(True, hashes[1:] != hashes[:-1])][:count])
