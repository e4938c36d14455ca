"""sacreBLEU and chrF as the sacrebleu command computes them, and fairseq's BLEU over tokens."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from sacrebleu.metrics.base import Metric, Score
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from mtdist.errors import ConfigError
from mtdist.text.subwords import WORD_START

# Two different words, so that an unknown never counts as a match.
UNKNOWN_IN_HYPOTHESIS = "UNKNOWNTOKENINHYP"
UNKNOWN_IN_REFERENCE = "UNKNOWNTOKENINREF"

_UNKNOWN = re.compile(f"{UNKNOWN_IN_REFERENCE}|<unk>")


class TextScorer:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def score(self, hypotheses: Sequence[str], references: Sequence[str]) -> Score:
        """Its `score` is the number, and its `str` is sacrebleu's line."""
        score: Score = self._metric.corpus_score(hypotheses, [references])
        return score

    @property
    def signature(self) -> str:
        """Known once something has been scored."""
        return str(self._metric.get_signature())


class BleuScorer(TextScorer):
    def __init__(
        self,
        language: str,
        *,
        tokenized: bool = False,
        tokenizer: str | None = None,
        lowercase: bool = False,
    ) -> None:
        """Unless one is named, the tokeniser is the one that sacrebleu picks for the language."""
        language = re.split("[-_]", language)[0]  # zh_CN is Chinese too
        tokenizer = "none" if tokenized else tokenizer
        try:
            metric = BLEU(trg_lang=language, tokenize=tokenizer, lowercase=lowercase, force=True)
        except RuntimeError:
            extra = (tokenizer or language).removesuffix("-mecab")
            raise ConfigError(
                f"BLEU for '{extra}' needs a tokeniser: pip install 'sacrebleu[{extra}]'"
            ) from None
        super().__init__(metric)


class ChrfScorer(TextScorer):
    def __init__(self, *, lowercase: bool = False) -> None:
        super().__init__(CHRF(lowercase=lowercase))


@dataclass(frozen=True)
class TokenBleu:
    """Prints as fairseq's `BLEU4 = ...`."""

    precisions: list[float]
    hypothesis_length: int
    reference_length: int

    @property
    def brevity_penalty(self) -> float:
        return min(1.0, math.exp(1 - self.reference_length / self.hypothesis_length))

    @property
    def score(self) -> float:
        mean_precision = math.pow(math.prod(self.precisions), 1 / len(self.precisions))
        return self.brevity_penalty * mean_precision * 100

    def __str__(self) -> str:
        precisions = "/".join(f"{precision * 100:.1f}" for precision in self.precisions)
        ratio = self.hypothesis_length / self.reference_length
        return (
            f"BLEU{len(self.precisions)} = {self.score:.2f}, {precisions} "
            f"(BP={self.brevity_penalty:.3f}, ratio={ratio:.3f}, "
            f"syslen={self.hypothesis_length}, reflen={self.reference_length})"
        )


class TokenBleuScorer:
    """BLEU over whatever stands between spaces. A reference's `<unk>` matches nothing.

    As in fairseq, an empty line counts as one token. fairseq tells n-grams apart by a hash that
    now and then collides, which adds a false match; these counts are exact.
    """

    def __init__(self, order: int = 4, *, add_one: bool = False) -> None:
        """`add_one` smooths the counts of all n-grams but single tokens."""
        self._counter = BLEU(tokenize="none", force=True, max_ngram_order=order)
        self._added = [0] + [int(add_one)] * (order - 1)

    def score(self, hypotheses: Sequence[str], references: Sequence[str]) -> TokenBleu:
        references = [re.sub(r"(?<!\S)<unk>(?!\S)", UNKNOWN_IN_REFERENCE, r) for r in references]
        hypotheses, references = ([s or "</s>" for s in side] for side in (hypotheses, references))
        counted = self._counter.corpus_score(hypotheses, [references])
        by_order = zip(counted.counts, counted.totals, self._added, strict=True)
        precisions = [(right + added) / max(1, total + added) for right, total, added in by_order]
        return TokenBleu(precisions, counted.sys_len, counted.ref_len)


def why_not_comparable(references: Sequence[str], remove_bpe_flag: str) -> str | None:
    """Why a score against these references, rebuilt from ids, is not that of the real text."""
    if has_subword_marks(references):
        return (
            f"The score is not comparable: it counts subwords. Pass {remove_bpe_flag} for '@@' "
            f"marks, or {remove_bpe_flag}=sentencepiece."
        )
    if unknowns := sum(len(_UNKNOWN.findall(line)) for line in references):
        return (
            f"The score is not comparable: the references hold {unknowns} unknown tokens. For "
            "a score to publish, run sacrebleu on the output of 'mtdist translate' and the "
            "original references."
        )
    return None


def has_subword_marks(lines: Sequence[str]) -> bool:
    marked = sum(WORD_START in line or "@@ " in line for line in lines)
    return marked > len(lines) // 100  # real text may hold a stray mark
