"""This module finds the differences of spelling that would distort a score."""

import logging

from mtdist.text.accents import compose_accents
from mtdist.text.subwords.marks import detect_subwords

logger = logging.getLogger(__name__)


def explain_incomparable(hypotheses: list[str], references: list[str]) -> str | None:
    """Explain why a score of this text would differ from one of plain text, if it would."""
    if detect_subwords(hypotheses) or detect_subwords(references):
        return "The score is not comparable: it counts subwords. Decode with --remove-bpe."
    if unknowns := sum(line.count("<unk>") for line in references):
        return (
            f"The score is not comparable: the references hold {unknowns} unknown tokens. "
            "Score against the original references, not generate's T lines."
        )
    return None


def unify_accents(texts: list[list[str]]) -> list[list[str]]:
    """Compose accents if the first text spells them unlike another, and else change nothing."""
    rows = list(zip(*texts, strict=True))
    differing = sum(
        any(_differ_in_accents(line, other) for other in others) for line, *others in rows
    )
    if differing <= len(rows) // 100:  # real text may hold a stray loose accent
        return texts
    logger.warning(
        "The translations and the references mix composed and decomposed accents, which are "
        "scored as equal. Normalise both to Unicode NFC to get this score from other tools."
    )
    return [list(map(compose_accents, lines)) for lines in texts]


def _differ_in_accents(first: str, second: str) -> bool:
    """Say whether an accented letter of both lines is a single character in only one of them."""
    shared = set(compose_accents(first)) & set(compose_accents(second))
    return shared & set(first) != shared & set(second)
