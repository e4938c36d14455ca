"""This module scores systems by BLEU and chrF++, and runs sacreBLEU's paired bootstrap on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF
from sacrebleu.significance import PairedTest, Result

_RESAMPLES = 1000
_MAX_RESAMPLED_LINES = 10**7  # sacreBLEU holds all resamples at once, at about 100 bytes a line


@dataclass(frozen=True)
class MetricScore:
    """A metric score is one system's BLEU or chrF++, with what the bootstrap says about it."""

    score: float
    mean: float
    """The mean score of the resampled test sets."""
    ci: float
    """Half the width of the 95% confidence interval."""
    p_value: float | None
    """The p-value of the difference from the first system. It is None for that system."""
    signature: str


@dataclass(frozen=True)
class SystemScores:
    """These are the scores of one system on one set of lines."""

    name: str
    bleu: MetricScore
    chrf: MetricScore
    """chrF++, which is chrF with word unigrams and bigrams."""
    wer: float | None = None
    cer: float | None = None
    """The word and character error rates in percent, if the sources are speech."""


def compare_systems(
    systems: Sequence[tuple[str, Sequence[str]]], references: Sequence[str], bleu_tokenizer: str
) -> list[SystemScores]:
    """Score each system's translations, and test whether they differ from the first system's."""
    metrics = {
        "bleu": BLEU(tokenize=bleu_tokenizer, force=True, references=[references]),
        "chrf": CHRF(word_order=2, references=[references]),
    }
    resamples = min(_RESAMPLES, _MAX_RESAMPLED_LINES // len(references))
    signatures, results = PairedTest(list(systems), metrics, None, "bs", resamples)()
    bleu, chrf = (
        _convert(cast(list[Result], results[metric]), str(signature))
        for metric, signature in signatures.items()
    )
    return [SystemScores(name, b, c) for (name, _), b, c in zip(systems, bleu, chrf, strict=True)]


def _convert(results: Sequence[Result], signature: str) -> list[MetricScore]:
    scores = []
    for result in results:
        assert result.mean is not None
        assert result.ci is not None
        # sacreBLEU gives identical systems its lowest p-value, which would call them different.
        is_tie = result.p_value is not None and result.score == results[0].score
        p_value = 1.0 if is_tie else result.p_value
        scores.append(
            MetricScore(result.score, float(result.mean), float(result.ci), p_value, signature)
        )
    return scores
