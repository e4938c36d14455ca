"""Score a file of translations against a file of references, in fairseq-score's words."""

import logging
import re
import unicodedata
from argparse import Namespace
from collections.abc import Iterator

from mtdist.config.options import flatten
from mtdist.config.score import ScoreConfig
from mtdist.decoding.scoring import BleuScorer, TokenBleuScorer, has_subword_marks
from mtdist.errors import DataError
from mtdist.text.lines import read_sentences

logger = logging.getLogger(__name__)

_UNSPACED = re.compile("[\u3040-\u30ff\u4e00-\u9fff]")  # kana and Han characters
_FAIRSEQS_OPTIONS = ("sys", "ref", "order", "ignore_case", "sacrebleu", "sentence_bleu")


def score_files(config: ScoreConfig) -> Iterator[str]:
    references, hypotheses = (
        [
            line.lower() if config.ignore_case else line
            for line in read_sentences(p, config.encoding)
        ]
        for p in (config.ref, config.sys)
    )
    if len(hypotheses) != len(references):
        raise DataError(
            f"--sys {config.sys} has {len(hypotheses):,} lines, but --ref {config.ref} has "
            f"{len(references):,}. Each translation must be on the line of its reference."
        )
    if not references:
        raise DataError(f"{config.ref} is empty, so there is nothing to score.")
    if caveat := _why_not_comparable(hypotheses, references):
        logger.warning(caveat)

    values = flatten(config)
    # Scripts pass over this first line of fairseq's to find the score on the second.
    yield str(Namespace(**{name: values[name] for name in _FAIRSEQS_OPTIONS}))
    if config.sacrebleu:
        tokenizer = config.tokenization.sacrebleu_tokenizer
        text = "".join(references)
        if not (tokenizer or config.target_lang) and len(_UNSPACED.findall(text)) > len(text) / 2:
            logger.warning("The text looks Chinese or Japanese, which needs -t zh or -t ja.")
        scorer = BleuScorer(config.target_lang or "", tokenizer=tokenizer)
        yield str(scorer.score(hypotheses, references))
    elif config.sentence_bleu:
        smoothed = TokenBleuScorer(config.order, add_one=True)
        for number, (hypothesis, reference) in enumerate(zip(hypotheses, references, strict=True)):
            yield f"{number} {smoothed.score([hypothesis], [reference])}"
    else:
        yield str(TokenBleuScorer(config.order).score(hypotheses, references))


def _why_not_comparable(hypotheses: list[str], references: list[str]) -> str | None:
    if has_subword_marks(hypotheses) or has_subword_marks(references):
        return "The score is not comparable: it counts subwords. Decode with --remove-bpe."
    if unknowns := sum(line.count("<unk>") for line in references):
        return (
            f"The score is not comparable: the references hold {unknowns} unknown tokens. "
            "Score against the original references, not generate's T lines."
        )
    if _is_composed(hypotheses) != _is_composed(references):
        return (
            "The score may be too low: only one file has accents that stand apart from their "
            "letters, and those do not match. Normalise both to Unicode NFC."
        )
    return None


def _is_composed(lines: list[str]) -> bool:
    loose = sum(not unicodedata.is_normalized("NFC", line) for line in lines)
    return loose <= len(lines) // 100  # real text may hold a stray one
