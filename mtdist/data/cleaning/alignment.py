"""This module refuses corpora whose sides are swapped, shifted or unrelated."""

from collections.abc import Iterable, Sequence

from mtdist.data.cleaning.profile import SAMPLE_PAIRS, build_profile
from mtdist.data.cleaning.shifts import LengthCheck, Shift
from mtdist.data.cleaning.spool import SpooledCorpus
from mtdist.data.cleaning.swaps import KnownCorpus, are_scripts_swapped, find_opposite_corpus
from mtdist.data.readers.corpus import Row, TextCorpus
from mtdist.errors import DataError

_EXAMPLES, _EXAMPLE_CHARACTERS = 2, 100
_MAX_COMPARED_CORPORA = 9


def require_aligned(corpus: SpooledCorpus, others: Sequence[SpooledCorpus] = ()) -> None:
    """Raise a DataError with example lines if lengths or scripts show a fault.

    `others` are the run's training corpora, which show what each language looks like.
    """
    origin = corpus.origin
    if origin.languages.is_speech:  # whose sources are no text to compare
        return
    related = [
        other
        for other in sorted(others, key=len, reverse=True)
        if other is not corpus and set(other.origin.languages) & set(origin.languages)
    ]
    known = [(other.origin, other.profile) for other in related[:_MAX_COMPARED_CORPORA]]
    require_unswapped(origin, corpus.sample_rows(corpus.has_both_sides, SAMPLE_PAIRS), known)

    check = LengthCheck(corpus.source.lengths, corpus.target.lengths)
    if shift := check.find_shift():
        raise _explain_shift(corpus, shift)
    if pairs := check.find_unrelated():
        raise _explain(
            f"The sides of {origin.path} seem unrelated: the lengths of its {origin.languages} "
            "pairs do not match.",
            _quote_pairs(origin, corpus.take_rows(pairs[:_EXAMPLES])),
            "Check that both sides come from the same corpus, and are in the same order",
        )


def require_unswapped(
    corpus: TextCorpus, rows: Sequence[Row], others: Sequence[KnownCorpus]
) -> None:
    """Raise a DataError if the scripts of `rows`, or the `others`, show the sides to be swapped."""
    source, target = corpus.languages
    if corpus.languages.is_speech:
        return
    if are_scripts_swapped(corpus.languages, rows):
        problem = (
            f"The sides of {corpus.path} seem swapped: by their scripts, it is {target}-{source} "
            f"and not {source}-{target}."
        )
    elif others and (other := find_opposite_corpus(corpus.languages, build_profile(rows), others)):
        problem = (
            f"The sides of {corpus.path} ({corpus.languages}) or those of {other.path} "
            f"({other.languages}) seem swapped: the two disagree on which language is which. "
            f"These lines are from {corpus.path}:"
        )
    else:
        return
    by_length = sorted(rows, key=lambda row: min(len(row[1]), len(row[2])))
    typical = sorted(by_length[len(rows) // 2 :][:_EXAMPLES])
    remedy = "Swap the files" if len(corpus.files) > 1 else "Name the right columns with --columns"
    raise _explain(problem, _quote_pairs(corpus, typical), f"{remedy}, or correct the languages")


def _explain_shift(corpus: SpooledCorpus, shift: Shift) -> DataError:
    (source, target), lines = corpus.origin.languages, []
    for index in sorted(shift.examples[:_EXAMPLES]):
        own, fitting = corpus.take_rows([index, index + shift.offset])
        lines += _quote_pairs(corpus.origin, [own])
        lines.append(_quote(fitting[0], target, fitting[2]))
    [(first_row, _, _)], distance = corpus.take_rows([shift.start]), abs(shift.offset)
    return _explain(
        f"The sides of {corpus.origin.path} seem shifted from about row {first_row} on: each "
        f"{source} line fits the {target} line {distance} row{'s' * (distance > 1)} "
        f"{'below' if shift.offset > 0 else 'above'} it.",
        lines,
        "Look there for a line that is missing, added or split in two",
    )


def _explain(problem: str, examples: Iterable[str], remedy: str) -> DataError:
    ending = f"{remedy}. If the corpus is right as it is, pass --no-alignment-check."
    return DataError("\n".join([problem, *examples, ending]))


def _quote_pairs(corpus: TextCorpus, rows: Iterable[Row]) -> list[str]:
    return [
        _quote(row[0], language, text)
        for row in rows
        for language, text in zip(corpus.languages, row[1:], strict=True)
    ]


def _quote(number: int, language: str, text: str) -> str:
    """Return a line of an example. `repr` escapes whatever could control a terminal."""
    ellipsis = "..." * (len(text) > _EXAMPLE_CHARACTERS)
    return f"  row {number}, {language}: {text[:_EXAMPLE_CHARACTERS]!r}{ellipsis}"
