"""sacreBLEU, as its own command computes it for the target language."""

from collections.abc import Callable, Sequence

from sacrebleu.metrics.bleu import BLEU, BLEUScore

from mtdist.errors import ConfigError
from mtdist.text.subwords import WORD_START

# Two different words, so that an unknown never counts as a match.
UNKNOWN_IN_HYPOTHESIS = "UNKNOWNTOKENINHYP"
UNKNOWN_IN_REFERENCE = "UNKNOWNTOKENINREF"


class BleuScorer:
    def __init__(self, language: str, *, tokenized: bool = False) -> None:
        try:
            self._metric = BLEU(
                trg_lang=language, tokenize="none" if tokenized else None, force=True
            )
        except RuntimeError:
            raise ConfigError(
                f"BLEU for '{language}' needs a tokeniser: pip install 'sacrebleu[{language}]'"
            ) from None

    def score(self, hypotheses: Sequence[str], references: Sequence[str]) -> BLEUScore:
        score: BLEUScore = self._metric.corpus_score(hypotheses, [references])
        return score

    @property
    def signature(self) -> str:
        """Known once something has been scored."""
        return str(self._metric.get_signature())


def why_not_comparable(references: Sequence[str], remove_bpe_flag: str) -> str | None:
    """Why a score against these references, rebuilt from ids, is not that of the real text."""
    marked = sum(WORD_START in line or "@@ " in line for line in references)
    if marked > len(references) // 100:  # real text may hold a stray mark
        return (
            f"BLEU is not comparable: it counts subwords. Pass {remove_bpe_flag} for '@@' marks, "
            f"or {remove_bpe_flag}=sentencepiece."
        )
    if unknowns := sum(line.count(UNKNOWN_IN_REFERENCE) for line in references):
        return (
            f"BLEU is not exactly comparable: the references hold {unknowns} unknown tokens. For "
            "a score to publish, run sacrebleu on the output of 'mtdist translate'."
        )
    return None


def moses_detokenizer(language: str) -> Callable[[str], str]:
    try:
        from sacremoses import MosesDetokenizer
    except ImportError:
        raise ConfigError("--eval-bleu-detok moses needs: pip install sacremoses") from None
    detokenizer = MosesDetokenizer(language)
    return lambda line: str(detokenizer.detokenize(line.split()))
