"""This module reads validation and test sets, and finds their lines that training has seen."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from mtdist.data.cleaning.spool import Hashes, SpooledCorpus, hash_sentences
from mtdist.data.prepared.held_out import contains
from mtdist.data.prepared.manifest import JudgingPart, JudgingSet
from mtdist.data.readers.corpus import Row
from mtdist.errors import DataError
from mtdist.logs import escape_controls
from mtdist.text.tokenizer import LanguagePair

MAX_PAIRS = 100_000
_RESERVED_NAMES = ("train", "train_inner")  # the log and the dashboards use these for training


def read_judging_rows(corpus: SpooledCorpus) -> list[Row]:
    """Return the pairs that have both sides, and refuse a set that is empty or too large."""
    origin, has_text = corpus.origin, corpus.has_both_sides
    if not 0 < (size := int(has_text.sum())) <= MAX_PAIRS:
        raise DataError(
            f"{origin.path} has {size:,} {origin.languages} pairs, but a validation or test set "
            f"must have from 1 to {MAX_PAIRS:,}."
        )
    return list(corpus.read_rows(has_text))


def build_judging_set(
    name: str, parts: Iterable[tuple[LanguagePair, Sequence[Row]]], training: Hashes
) -> JudgingSet:
    """Join the parts of each direction. `training` holds the sorted hashes of training sources."""
    by_languages: dict[LanguagePair, list[Row]] = {}
    for languages, rows in parts:
        by_languages.setdefault(languages, []).extend(rows)
    joined = []
    for languages, rows in by_languages.items():
        sources, references = [row[1] for row in rows], [row[2] for row in rows]
        seen = np.flatnonzero(contains(training, hash_sentences(sources))).tolist()
        joined.append(JudgingPart(languages, sources, references, seen))
    return JudgingSet(name, [part for part in joined if part.sources])


def make_names_unique(sets: Iterable[JudgingSet]) -> list[JudgingSet]:
    """Add a number to each name that is taken, since scores are logged and plotted by name."""
    taken, result = set(_RESERVED_NAMES), []
    for judging in sets:
        stem = escape_controls(judging.name).lstrip(".") or "set"  # it names a folder too
        names = (f"{stem}{number if number > 1 else ''}" for number in count(1))
        taken.add(name := next(name for name in names if name not in taken))
        result.append(replace(judging, name=name))
    return result
