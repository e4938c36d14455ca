"""Translate a split of a data-bin into fairseq's S, T, H, D and P lines, and score it."""

import logging
import math
import time
from collections.abc import Iterator

from mtdist.config.decoding import GenerateConfig
from mtdist.data.data_bin import DataBin
from mtdist.decoding.beam_search import Hypothesis
from mtdist.decoding.scoring import (
    UNKNOWN_IN_HYPOTHESIS,
    UNKNOWN_IN_REFERENCE,
    BleuScorer,
    why_not_comparable,
)
from mtdist.decoding.searcher import Searcher
from mtdist.model.device import describe_device
from mtdist.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def generate(config: GenerateConfig) -> Iterator[str]:
    """Yield the output line by line; the score is the last."""
    searcher = Searcher(config.path, config.decoding)
    source, target = searcher.vocabularies
    data = DataBin(config.data_bin, default_languages=(source.language, target.language))
    searcher.vocabularies.require_same_ids(data.vocabularies, config.path)
    corpus = data.split(config.gen_subset)
    scorer, remove_bpe = BleuScorer(target.language), config.decoding.remove_bpe
    logger.info(
        "translating %d sentences on %s", len(corpus), describe_device(searcher.model.device)
    )

    hypotheses, references, tokens, started = [], [], 0, time.perf_counter()
    for index, found in searcher.search(corpus.source):
        reference = corpus.target[index].tolist()
        hypotheses.append(target.as_text(found[0].tokens, remove_bpe, UNKNOWN_IN_HYPOTHESIS))
        references.append(target.as_text(reference, remove_bpe, UNKNOWN_IN_REFERENCE))
        tokens += len(found[0].tokens)
        if not config.quiet:
            yield f"S-{index}\t{source.as_text(corpus.source[index].tolist(), remove_bpe)}"
            yield f"T-{index}\t{target.as_text(reference, remove_bpe, unknown='<<unk>>')}"
            for hypothesis in found[: config.nbest]:
                yield from _hypothesis_lines(index, hypothesis, target, remove_bpe)

    seconds = time.perf_counter() - started
    logger.info(
        f"Translated {len(corpus):,} sentences ({tokens:,} tokens) in {seconds:.1f}s "
        f"({len(corpus) / seconds:.2f} sentences/s, {tokens / seconds:.2f} tokens/s)"
    )
    if caveat := why_not_comparable(references, "--remove-bpe"):
        logger.warning(caveat)
    score = scorer.score(hypotheses, references)
    yield f"sacreBLEU signature: {scorer.signature}"
    yield f"Generate {config.gen_subset} with beam={config.decoding.search.beam}: {score}"


def _hypothesis_lines(
    index: int, hypothesis: Hypothesis, target: Vocabulary, remove_bpe: str | None
) -> Iterator[str]:
    score = hypothesis.score / math.log(2)  # fairseq prints base 2
    yield f"H-{index}\t{score}\t{target.as_symbols(hypothesis.tokens, remove_bpe)}"
    yield f"D-{index}\t{score}\t{target.as_text(hypothesis.tokens, remove_bpe)}"
    yield f"P-{index}\t" + " ".join(f"{p / math.log(2):.4f}" for p in hypothesis.log_probabilities)
