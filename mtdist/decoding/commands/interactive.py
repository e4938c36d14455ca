"""This module runs `mtdist interactive`, which prints fairseq's S, W, H, D and P lines."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

from mtdist.config.commands.interactive import InteractiveConfig
from mtdist.decoding.commands.buffers import read_buffers
from mtdist.decoding.commands.labelled_lines import format_hypotheses
from mtdist.decoding.models import list_model_folders, load_models
from mtdist.decoding.searcher import Searcher
from mtdist.text.input_encoder import InputEncoder

logger = logging.getLogger(__name__)


def interactive(config: InteractiveConfig) -> Iterator[str]:
    """Yield the output for each buffer of input at once, so that a program can wait for it."""
    started, decoding = time.perf_counter(), config.decoding
    if not (decoding.max_tokens or decoding.batch_size):
        decoding = replace(decoding, batch_size=1)  # as in fairseq
    ensemble, stored_tokenizer, _ = load_models(config.path, config.dictionaries, decoding.device)
    searcher = Searcher(ensemble, stored_tokenizer.special_ids, decoding)
    folders = list_model_folders(config.path, config.dictionaries.data)
    asked = config.dictionaries
    direction = stored_tokenizer.choose_direction(asked.source_lang, asked.target_lang)
    tag = stored_tokenizer.get_source_prefix(direction)
    encoder = InputEncoder(stored_tokenizer.with_direction(direction), decoding.tokenizer, folders)
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    logger.info("Type the input sentence and press return:")

    seconds, first_line, source = 0.0, 1, config.lines
    for buffer in read_buffers(source.input, source.encoding, repeat(source.buffer_size or 1)):
        sources, tokenizer = encoder.encode(buffer)
        encoded = {line: tag + ids for line, ids in enumerate(sources, first_line)}
        first_line += len(buffer)
        if config.skip_invalid_size_inputs_valid_test:
            encoded = _drop_too_long(encoded, searcher.max_source_positions)
        for result in sorted(searcher.search_lines(encoded), key=lambda each: each.index):
            seconds += result.seconds
            number = result.index - 1  # labels count from 0
            tokens = tokenizer.format_tokens(result.source[len(tag) :].tolist(), side="source")
            yield f"S-{number}\t{tokens}"
            yield f"W-{number}\t{result.seconds:.3f}\tseconds"
            yield from format_hypotheses(replace(result, index=number), config.nbest, tokenizer)
    total = time.perf_counter() - started
    logger.info(f"Total time: {total:.3f} seconds; translation time: {seconds:.3f}")


def _drop_too_long(sentences: dict[int, list[int]], limit: int) -> dict[int, list[int]]:
    for line, ids in sentences.items():
        if len(ids) > limit:
            logger.warning(
                f"Sentence {line - 1} has more than {limit} tokens and is left out (line {line})."
            )
    return {line: ids for line, ids in sentences.items() if len(ids) <= limit}
