"""This module scores systems on a test set, and on its lines that training has not seen."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mtdist.metrics.comparability import explain_incomparable, unify_accents
from mtdist.metrics.error_rates import compute_error_rates
from mtdist.metrics.evaluation_sets import EvaluationSet
from mtdist.metrics.scorers import choose_tokenizer
from mtdist.metrics.significance import SystemScores, compare_systems

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """An evaluation holds the systems' scores on one direction of one test corpus."""

    test_file: str
    source_lang: str
    target_lang: str
    lines: int
    """The number of lines that were scored."""
    skipped_rows: int
    """The number of rows that were not scored, because they lack a side."""
    seen_lines: int | None
    """The number of lines whose source is in `train_file`, or None without that option."""
    systems: list[SystemScores]
    """The scores of each system that has this direction, in the order in which they were given."""
    unseen: list[SystemScores] | None
    """The scores on the lines that were not seen. None without `train_file` or without any."""


def score_systems(
    test_set: EvaluationSet,
    systems: Sequence[tuple[str, list[str]]],
    unseen: Sequence[int] | None,
    named_tokenizer: str | None,
) -> Evaluation:
    """Score each named system's translations on all lines, and on the `unseen` ones."""
    logger.info("scoring %s", test_set)
    for name, lines in systems:
        if caveat := explain_incomparable(lines, test_set.references):
            logger.warning("%s on %s: %s", name, test_set, caveat)
    references, *texts = unify_accents([test_set.references, *(lines for _, lines in systems)])
    tokenizer, size = named_tokenizer or choose_tokenizer(references), len(references)

    def compare(indices: Sequence[int]) -> list[SystemScores]:
        chosen = [
            (name, [text[i] for i in indices])
            for (name, _), text in zip(systems, texts, strict=True)
        ]
        wanted = [references[i] for i in indices]
        scores = compare_systems(chosen, wanted, tokenizer)
        if not test_set.corpus.languages.is_speech:
            return scores
        rates = (compute_error_rates(lines, wanted) for _, lines in chosen)
        return [replace(s, wer=r["wer"], cer=r["cer"]) for s, r in zip(scores, rates, strict=True)]

    scores, unseen_scores = compare(range(size)), None
    if unseen:
        unseen_scores = scores if len(unseen) == size else compare(unseen)
    return Evaluation(
        str(test_set.corpus.path),
        *test_set.corpus.languages,
        lines=size,
        skipped_rows=len(test_set.rows) - size,
        seen_lines=None if unseen is None else size - len(unseen),
        systems=scores,
        unseen=unseen_scores,
    )
