"""The score that closes generate's output."""

import logging

from mtdist.config.decoding import GenerateConfig
from mtdist.decoding.scoring import (
    BleuScorer,
    ChrfScorer,
    TextScorer,
    TokenBleuScorer,
    why_not_comparable,
)
from mtdist.errors import ConfigError
from mtdist.text.codec import TextCodec
from mtdist.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

ESCAPED_UNKNOWN = "<<unk>>"  # in references, so that it differs from a hypothesis's <unk>


class SplitScore:
    """Scores the D lines against the T lines, or their ids where fairseq does."""

    def __init__(self, config: GenerateConfig, target: TextCodec) -> None:
        self._target, self._scorer = target, _scorer(config, target.vocabulary)
        is_joined = config.decoding.text.remove_bpe or target.vocabulary.subwords
        self._counts_ids = isinstance(self._scorer, TokenBleuScorer) and not is_joined
        self._hypotheses: list[str] = []
        self._references: list[str] = []

    def add(self, hypothesis: list[int], reference: list[int]) -> None:
        self._hypotheses.append(self._spelled(hypothesis, "<unk>"))
        self._references.append(self._spelled(reference, ESCAPED_UNKNOWN))

    def report(self) -> str:
        """The score's line. What a reader should know about it goes to the log."""
        line = str(self._scorer.score(self._hypotheses, self._references))
        if caveat := why_not_comparable(self._references, "--remove-bpe"):
            logger.warning(caveat)
        if isinstance(self._scorer, TextScorer):
            logger.info("sacreBLEU signature: %s", self._scorer.signature)
        else:
            logger.info("BLEU4 depends on the tokenisation; --scoring sacrebleu is the standard.")
        return line

    def _spelled(self, ids: list[int], unknown: str) -> str:
        if not self._counts_ids:
            return self._target.as_text(ids, unknown)
        symbols = self._target.vocabulary.dictionary.symbols
        return " ".join(symbols[token] for token in ids[:-1])  # a stray <s> counts too


def _scorer(config: GenerateConfig, target: Vocabulary) -> TextScorer | TokenBleuScorer:
    scoring = config.scoring or ("sacrebleu" if target.subwords else "bleu")
    tokenizer, lowercase = config.tokenization.sacrebleu_tokenizer, config.sacrebleu_lowercase
    if scoring == "sacrebleu":
        return BleuScorer(target.language, tokenizer=tokenizer, lowercase=lowercase)
    if tokenizer or (lowercase and scoring == "bleu"):
        raise ConfigError("The --sacrebleu-... flags need --scoring sacrebleu.")
    return ChrfScorer(lowercase=lowercase) if scoring == "chrf" else TokenBleuScorer()
