"""This module lines up translations that were made elsewhere with the rows of the test sets."""

import logging
from collections.abc import Iterable, Sequence
from itertools import islice, product, zip_longest

from mtdist.data.readers.corpus import Row
from mtdist.errors import DataError
from mtdist.metrics.evaluation_sets import EvaluationSet

logger = logging.getLogger(__name__)

_MAX_COPIED_SHARE = 0.9


def line_up(
    name: str, sentences: Iterable[str], test_sets: Sequence[EvaluationSet]
) -> dict[EvaluationSet, list[str]]:
    """Return the translations of each set's sources. `sentences` cover all sets, in their order."""
    rows, lines = [row for test_set in test_sets for row in test_set.rows], list(sentences)
    if not any(lines):
        raise DataError(f"{name} holds no translations.")
    readings = _find_readings(lines, rows)
    if not readings:
        raise DataError(_explain_length(name, len(lines), test_sets))
    if len(readings) > 1:
        number = next(number for number, *sides in rows if not all(sides))
        raise DataError(
            f"{name} lines up with the test rows in more than one way, since it has blank lines "
            f"and row {number} lacks a side. Give one line for each row that has both sides, and "
            "no other line."
        )
    remaining = iter(readings.pop())
    translations = {each: list(islice(remaining, len(each.sources))) for each in test_sets}
    for test_set, own in translations.items():
        _warn_of_untranslated(name, own, test_set)
    return translations


def _find_readings(lines: list[str], rows: list[Row]) -> set[tuple[str, ...]]:
    """Return the translations of the complete rows, for each way in which the lines fit the rows.

    The lines may cover all rows, those with a source, or those with both sides. If no count fits
    exactly, the blank lines at the end are ignored, or else all blank lines.
    """
    with_source = [row for row in rows if row[1]]
    layouts = (rows, with_source, [row for row in with_source if row[2]])
    fits = [(lines, layout) for layout in layouts if len(layout) == len(lines) and lines[-1]]
    if not fits:
        loose = product((lines, list(filter(None, lines))), layouts)
        fits = [(kept, layout) for kept, layout in loose if _fits_loosely(kept, layout)]
    return {
        tuple(line for line, (_, *sides) in zip(kept, layout, strict=False) if all(sides))
        for kept, layout in fits
    }


def _fits_loosely(lines: list[str], rows: list[Row]) -> bool:
    """Say whether each source has a line, and each line with text has a source."""
    pairs = zip_longest(lines, (source for _, source, _ in rows))
    return all(line is not None if source else not line for line, source in pairs)


def _explain_length(name: str, count: int, test_sets: Sequence[EvaluationSet]) -> str:
    sizes = ", ".join(f"{test_set} has {len(test_set.rows):,} rows" for test_set in test_sets)
    remedy = "Give one line for each row, and none for a header."
    if len(test_sets) > 1:
        remedy = (
            "Join the translations of all these in this order, with one line for each row, or "
            "score one test set and direction at a time."
        )
    return f"{name} has {count:,} lines, but {sizes}. {remedy}"


def _warn_of_untranslated(name: str, translations: list[str], test_set: EvaluationSet) -> None:
    rows = zip(translations, test_set.sources, test_set.references, strict=True)
    is_copy = [line == source for line, source, reference in rows if source != reference]
    if sum(is_copy) > _MAX_COPIED_SHARE * len(is_copy):
        logger.warning(
            f"{name} repeats the source of {test_set}, so its score is that of not translating. "
            "If you meant otherwise, check the file and the order of the languages."
        )
    if blank := translations.count(""):
        logger.warning(f"{name} leaves {blank:,} of the scored lines of {test_set} blank")
