"""This module implements `mtdist score`, whose output has the form of fairseq-score's."""

import logging
from argparse import Namespace
from collections.abc import Iterator

from mtdist.config.commands.score import ScoreConfig
from mtdist.config.options import flatten
from mtdist.errors import DataError
from mtdist.metrics.bleu_tokenizers import require_installed
from mtdist.metrics.comparability import explain_incomparable, unify_accents
from mtdist.metrics.scorers import (
    BleuScorer,
    TokenBleuScorer,
    choose_tokenizer,
    describe_token_bleu,
)
from mtdist.text.lines import read_sentences, trim_blank_ends

logger = logging.getLogger(__name__)

_PRINTED_OPTIONS = ("sys", "ref", "order", "ignore_case", "sacrebleu", "sentence_bleu")


def score_files(config: ScoreConfig) -> Iterator[str]:
    """Yield the lines that the command prints."""
    require_installed(named := config.tokenization.sacrebleu_tokenizer)
    hypotheses, *references = unify_accents(_read_aligned(config))
    all_references = [line for lines in references for line in lines]
    if caveat := explain_incomparable(hypotheses, all_references):
        logger.warning(caveat)

    values = flatten(config)
    if len(references) == 1:
        (values["ref"],) = values["ref"]
    # fairseq prints its options first, so users' scripts look for the score on line two.
    yield str(Namespace(**{name: values[name] for name in _PRINTED_OPTIONS}))
    tokenizer = named or choose_tokenizer(all_references, trusts_spaces=not config.sacrebleu)
    if config.sacrebleu:
        scorer = BleuScorer(tokenizer=tokenizer)
        score = scorer.score(hypotheses, *references)
        logger.info("sacreBLEU signature: %s", scorer.signature)
        yield str(score)
        return
    logger.info(describe_token_bleu(tokenizer))
    token_scorer = TokenBleuScorer(tokenizer, config.order, add_one=config.sentence_bleu)
    if config.sentence_bleu:
        for number, row in enumerate(zip(hypotheses, *references, strict=True)):
            yield f"{number} {token_scorer.score(*([line] for line in row))}"
    else:
        yield str(token_scorer.score(hypotheses, *references))


def _read_aligned(config: ScoreConfig) -> list[list[str]]:
    """Read the translations and then each reference, all with the same number of lines."""
    # The references go first, so that a missing one is reported without waiting for a pipe.
    *references, hypotheses = (
        [s.lower() if config.ignore_case else s for s in read_sentences(path, config.encoding)]
        for path in (*config.ref, config.sys)
    )
    hypotheses, *references = trim_blank_ends([hypotheses, *references])
    for path, lines in zip(config.ref, references, strict=True):
        if len(lines) != len(hypotheses):
            raise DataError(
                f"--sys {config.sys} has {len(hypotheses):,} lines, but --ref {path} has "
                f"{len(lines):,}. Each translation must be on the line of its reference."
            )
        if not any(lines):
            raise DataError(f"{path} is empty, so there is nothing to score.")
    return [hypotheses, *references]
