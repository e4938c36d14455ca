"""Translate lines of text into fairseq's S, W, H, D and P lines, in the order of the input."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace

from mtdist.config.decoding import InteractiveConfig
from mtdist.decoding.labelled_lines import hypothesis_lines
from mtdist.decoding.models import load_models
from mtdist.decoding.searcher import Searcher
from mtdist.text.codec import TextCodec
from mtdist.text.lines import in_chunks, read_sentences

logger = logging.getLogger(__name__)


def interactive(config: InteractiveConfig) -> Iterator[str]:
    """Yield a buffer's lines before reading the next, so that a program can hold a dialogue."""
    started, decoding = time.perf_counter(), config.decoding
    if not (decoding.max_tokens or decoding.batch_size):
        decoding = replace(decoding, batch_size=1)  # as in fairseq
    ensemble, vocabularies, _ = load_models(config.path, config.dictionaries, decoding.device)
    searcher = Searcher(ensemble, decoding)
    source, target = (TextCodec(vocabulary, decoding.text) for vocabulary in vocabularies)
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    logger.info("Type the input sentence and press return:")

    seconds, lines = 0.0, enumerate(read_sentences(config.lines.input, config.lines.encoding))
    for buffer in in_chunks(lines, config.lines.buffer_size or 1):
        numbers, sentences = zip(*buffer, strict=True)
        encoded = dict(zip(numbers, source.encode(sentences), strict=True))
        if config.skip_invalid_size_inputs_valid_test:
            encoded = _without_overlong(encoded, searcher.max_source_positions)
        results = searcher.search_lines(list(encoded.values()))
        for number, decoded in zip(encoded, sorted(results, key=lambda d: d.index), strict=True):
            seconds += decoded.seconds
            yield f"S-{number}\t{source.as_symbols(decoded.source)}"
            yield f"W-{number}\t{decoded.seconds:.3f}\tseconds"
            yield from hypothesis_lines(replace(decoded, index=number), config.nbest, target)
    total = time.perf_counter() - started
    logger.info(f"Total time: {total:.3f} seconds; translation time: {seconds:.3f}")


def _without_overlong(sentences: dict[int, list[int]], limit: int) -> dict[int, list[int]]:
    for number, ids in sentences.items():
        if len(ids) > limit:
            logger.warning(f"Sentence {number} has more than {limit} tokens and is left out.")
    return {number: ids for number, ids in sentences.items() if len(ids) <= limit}
