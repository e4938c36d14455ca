"""This module runs `mtdist generate`, which translates and scores a split of a data-bin."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mtdist.config.commands.generate import GenerateConfig
from mtdist.data.corpus import Indices, Sentences
from mtdist.data.tagging import tag_sources
from mtdist.decoding.commands.labelled_lines import format_hypotheses
from mtdist.decoding.commands.split_score import ESCAPED_UNKNOWN, SplitScorer
from mtdist.decoding.fairseq_order import batch_split, draw_order, make_batch_limits
from mtdist.decoding.models import load_models
from mtdist.decoding.searcher import Searcher, SearchResult, format_numbers
from mtdist.errors import ConfigError, DataError
from mtdist.model.device import describe_device
from mtdist.terminal import track_progress
from mtdist.text.subwords.marks import SENTENCEPIECE
from mtdist.text.tokenizer import MAX_UNKNOWN_SHARE, SpecialIds, measure_unknown_share

logger = logging.getLogger(__name__)

_SAMPLE_SENTENCES = 1000


def generate(config: GenerateConfig) -> Iterator[str]:
    """Check the inputs, and return an iterator over fairseq's output lines and the score."""
    return _GenerateCommand(config).run()


class _GenerateCommand:
    """This class runs `mtdist generate`. Its constructor raises any error that the inputs cause."""

    def __init__(self, config: GenerateConfig) -> None:
        self._config, options = config, config.decoding.tokenizer
        self._ensemble, tokenizer, data_bin = load_models(
            config.path, config.data_bin, config.decoding.device
        )
        assert data_bin
        self._searcher = Searcher(self._ensemble, tokenizer.special_ids, config.decoding)
        sources, self._references = data_bin.open_sides(config.gen_subset)
        if self._references is None and (config.score_reference or config.prefix_size):
            raise ConfigError(
                f"{sources.prefix} has no references, which --score-reference and "
                "--prefix-size need."
            )
        (direction,) = data_bin.tokenizer.language_pairs
        self._tag_length = len(tokenizer.get_source_prefix(direction))
        self._sources = tag_sources(sources, tokenizer, direction)
        if config.truncate_source:
            self._sources = self._searcher.truncate(self._sources)

        # Back-translation pairs the S and H lines, so both need the form that preprocess was given.
        if data_bin.is_from_raw_text and self._references is None and not options.remove_bpe:
            options = replace(options, remove_bpe=SENTENCEPIECE)
        tokenizer = tokenizer.with_languages([direction])
        self._tokenizer = data_bin.match_text_form(tokenizer).with_options(options)
        self._scorer = None if self._references is None else SplitScorer(config, self._tokenizer)
        self._indices = self._drop_too_long(self._select_shard())
        _warn_of_unknowns(sources, str(sources.prefix), tokenizer.special_ids)

    def run(self) -> Iterator[str]:
        """Yield the output lines in the order of the batches, and then the score."""
        config, count = self._config, len(self._indices)
        shard = f" (shard {config.shard_id} of {config.num_shards})" * (config.num_shards > 1)
        device = describe_device(self._ensemble.device)
        logger.info(f"translating {count:,} of {len(self._sources):,} sentences{shard} on {device}")
        tokens, started = 0, time.perf_counter()
        for result in track_progress(self._decode(), "translating", count):
            best = result.hypotheses[0].tokens
            tokens += len(best)
            reference = self._references[result.index].tolist() if self._references else None
            if self._scorer and reference:
                self._scorer.add(best, reference)
            if not config.quiet:
                yield from self._format_sentence(result, reference)

        seconds = time.perf_counter() - started
        logger.info("NOTE: hypothesis and token scores are output in base 2")
        logger.info(
            f"Translated {count:,} sentences ({tokens:,} tokens) in {seconds:.1f}s "
            f"({count / seconds:.2f} sentences/s, {tokens / seconds:.2f} tokens/s)"
        )
        if self._scorer and count:
            beam = config.decoding.search.beam
            yield f"Generate {config.gen_subset} with beam={beam}: {self._scorer.report()}"

    def _format_sentence(self, result: SearchResult, reference: list[int] | None) -> Iterator[str]:
        source = self._tokenizer.decode(result.source[self._tag_length :].tolist(), side="source")
        yield f"S-{result.index}\t{source}"
        if reference:
            yield f"T-{result.index}\t{self._tokenizer.decode(reference, unknown=ESCAPED_UNKNOWN)}"
        nbest = 1 if self._config.score_reference else self._config.nbest
        yield from format_hypotheses(result, nbest, self._tokenizer)

    def _decode(self) -> Iterator[SearchResult]:
        config, sources, references = self._config, self._sources, self._references
        limits = make_batch_limits(config.decoding)
        batches = batch_split(sources, references, self._indices, limits)
        if references and config.score_reference:
            return self._searcher.score(sources, batches, references)
        if references and (size := config.prefix_size):
            return self._searcher.search(sources, batches, lambda index: references[index][:size])
        return self._searcher.search(sources, batches)

    def _select_shard(self) -> Indices:
        """Return this shard's sentences. They depend only on the ids, so shards never overlap."""
        config, count = self._config, len(self._sources)
        is_shuffled = config.gen_subset != "test"  # as in fairseq
        order = draw_order(count, config.decoding.seed) if is_shuffled else np.arange(count)
        shard: Indices = order[order % config.num_shards == config.shard_id]
        return shard

    def _drop_too_long(self, indices: Indices) -> Indices:
        config, source_limit = self._config, self._searcher.max_source_positions
        max_positions = self._ensemble.max_target_positions
        target_limit = min(max_positions, config.max_target_positions or max_positions)
        is_long = self._sources.lengths[indices] > source_limit
        if self._references:
            is_long |= self._references.lengths[indices] > target_limit
        if not is_long.any():
            return indices
        ids = indices[is_long].tolist()
        finding = (
            f"{len(ids):,} sentences of '{config.gen_subset}' have more than {source_limit} source "
            f"or {target_limit} target tokens ({format_numbers('id', ids)})"
        )
        if not config.skip_invalid_size_inputs_valid_test:
            raise DataError(
                f"{finding}.\nLeave them out with --skip-invalid-size-inputs-valid-test, or cut "
                "long sources with --truncate-source."
            )
        logger.warning(f"{finding} and are left out.")
        return indices[~is_long]


def _warn_of_unknowns(sources: Sentences, location: str, special_ids: SpecialIds) -> None:
    """Warn if a split has many <unk>. No subword model can help, since the words are lost."""
    sample = range(0, len(sources), max(1, len(sources) // _SAMPLE_SENTENCES))
    share = measure_unknown_share((sources[index].tolist() for index in sample), special_ids)
    if share > MAX_UNKNOWN_SHARE:
        logger.warning(
            f"{share:.0%} of the tokens in {location} are <unk>. Preprocess the text again "
            "with the model's subwords, or give it to 'mtdist translate'."
        )
