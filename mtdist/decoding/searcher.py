"""This module runs beam search over any number of encoded sentences, in batches that fit."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from mtdist.audio.clips import Clip
from mtdist.config.sections.decoding import DecodingConfig
from mtdist.data.corpus import Indices, Sentences
from mtdist.decoding.beam_search import Hypothesis, beam_search, score_references
from mtdist.decoding.ensemble import Ensemble
from mtdist.decoding.fairseq_order import batch_lines, draw_order, make_batch_limits
from mtdist.decoding.memory import BatchSplitter
from mtdist.decoding.sources import TruncatedSentences, fit_sources
from mtdist.text.tokenizer import (
    MAX_UNKNOWN_SHARE,
    MIN_TOKENS_TO_JUDGE,
    SpecialIds,
    measure_unknown_share,
)

logger = logging.getLogger(__name__)

_FAIRSEQ_INTERACTIVE_SEED = 1
_NUMBERS_SHOWN = 20
_HYPOTHESES_PER_THREAD = 1280  # a larger batch overflows a CPU's cache

BatchHypotheses = list[list[Hypothesis]]


@dataclass(frozen=True)
class SearchResult:
    """A result holds the hypotheses for one source sentence, best first."""

    index: int
    """The sentence's index in its split, or its line number."""
    source: Indices
    """The source ids that the model read, after any truncation."""
    hypotheses: list[Hypothesis]
    seconds: float
    """The time that the sentence's batch took, divided by the batch's size."""


class Searcher:
    """A searcher translates or scores batches, and warns of sentences that had to be cut."""

    def __init__(self, ensemble: Ensemble, special_ids: SpecialIds, config: DecodingConfig) -> None:
        self._ensemble, self._special_ids, self._config = ensemble, special_ids, config
        limit = ensemble.max_source_positions
        self.max_source_positions = min(limit, config.max_source_positions or limit)
        self._generator = torch.Generator(ensemble.device).manual_seed(config.seed)
        self._splitter = BatchSplitter()
        self._has_warned_of_unknowns = False

    def search_lines(self, encoded: Mapping[int, list[int]]) -> Iterator[SearchResult]:
        """Batch and translate input lines. Short sentences come out first.

        The keys are line numbers, and each result's index is its line number.
        """
        lines = list(encoded)
        results = self.search_segments(list(encoded.values()), lines)
        return self.warn_of_length_limit(
            (replace(result, index=lines[result.index]) for result in results), "line"
        )

    def search_segments(
        self,
        segments: Sequence[list[int] | Clip],
        lines: Sequence[int],
        tags: Sequence[int] = (),
        suffix_size: int = 0,
    ) -> Iterator[SearchResult]:
        """Batch and translate segments, which come from these `lines`. Short ones come out first.

        Each result's index is its segment's. The caller must warn of the length limit. `tags`
        go before every target. A source that is cut keeps the `suffix_size` ids of its prompt.
        """
        if texts := [ids for ids in segments if isinstance(ids, list)]:
            self._warn_of_unknowns(texts)
            self._warn_of_long_sources(np.fromiter(map(len, texts), np.int32), "line", lines)
        sources = fit_sources(segments, self.max_source_positions, suffix_size)
        order = draw_order(len(sources), _FAIRSEQ_INTERACTIVE_SEED)
        batches = batch_lines(sources, order, make_batch_limits(self._config))
        return self._search(sources, batches, tags=tags)

    def truncate(self, sentences: Sentences) -> Sentences:
        """Cut the sources that are too long, with a warning that gives their ids."""
        self._warn_of_long_sources(sentences.lengths, "id", range(len(sentences)))
        return TruncatedSentences(sentences, self.max_source_positions)

    def _warn_of_long_sources(
        self, lengths: NDArray[np.int32], noun: str, numbers: Sequence[int]
    ) -> None:
        limit = self.max_source_positions
        if too_long := [numbers[index] for index in np.flatnonzero(lengths > limit).tolist()]:
            owner = "the model's " * (limit == self._ensemble.max_source_positions)
            logger.warning(
                f"{len(too_long)} of {len(lengths)} sentences are cut to the limit of {limit} "
                f"source tokens, which is {owner}--max-source-positions "
                f"({format_numbers(noun, too_long)}). Split long lines into sentences."
            )

    def search(
        self,
        sources: Sentences,
        batches: Iterable[Indices],
        get_prefix: Callable[[int], Indices] | None = None,
    ) -> Iterator[SearchResult]:
        """Translate each batch. `get_prefix` gives the ids that must start a sentence's target."""
        return self.warn_of_length_limit(self._search(sources, batches, get_prefix), "id")

    def _search(
        self,
        sources: Sentences,
        batches: Iterable[Indices],
        get_prefix: Callable[[int], Indices] | None = None,
        tags: Sequence[int] = (),
    ) -> Iterator[SearchResult]:
        def decode(part: Indices, width: int) -> BatchHypotheses:
            return beam_search(
                self._ensemble,
                [sources[index] for index in part],
                self._config.search,
                tags=tags,
                prefixes=[*map(get_prefix, part)] if get_prefix else None,
                source_width=width,
                generator=self._generator,
            )

        return self._run_batches(decode, sources, batches)

    def score(
        self, sources: Sentences, batches: Iterable[Indices], references: Sentences
    ) -> Iterator[SearchResult]:
        """Yield each reference as the only hypothesis of its source, with the models' score."""

        def decode(part: Indices, width: int) -> BatchHypotheses:
            sides = ([side[index] for index in part] for side in (sources, references))
            return score_references(self._ensemble, *sides)

        return self._run_batches(decode, sources, batches)

    def _run_batches(
        self,
        decode: Callable[[Indices, int], BatchHypotheses],
        sources: Sentences,
        batches: Iterable[Indices],
    ) -> Iterator[SearchResult]:
        for batch in batches:
            started, width = time.perf_counter(), int(sources.lengths[batch].max())
            runs = (self._splitter.run(decode, own, width) for own in self._slice_for_cpu(batch))
            for part, found in chain.from_iterable(runs):
                seconds = (time.perf_counter() - started) / len(part)
                for index, hypotheses in zip(part.tolist(), found, strict=True):
                    yield SearchResult(index, sources[index], hypotheses, seconds)
                started = time.perf_counter()

    def _slice_for_cpu(self, batch: Indices) -> list[Indices]:
        search = self._config.search
        if self._ensemble.device.type != "cpu" or search.sampling:  # samples depend on the batch
            return [batch]
        most = max(1, _HYPOTHESES_PER_THREAD * torch.get_num_threads() // search.beam)
        return np.array_split(batch, math.ceil(len(batch) / most))

    def warn_of_length_limit(
        self, results: Iterable[SearchResult], noun: str
    ) -> Iterator[SearchResult]:
        """Yield `results`, and then warn of the translations that reached a length limit."""
        total, cut_by_limit = 0, defaultdict(list)
        for result in results:
            total += 1
            if (best := result.hypotheses[0]).reached_limit:
                cut_by_limit[self._describe_limit(len(best.tokens))].append(result.index)
            yield result
        for limit, cut in cut_by_limit.items():
            logger.warning(
                f"{len(cut)} of {total} translations were cut at the length limit, which is "
                f"{limit} ({format_numbers(noun, cut)})."
            )

    def _describe_limit(self, length: int) -> str:
        search, max_positions = self._config.search, self._ensemble.max_target_positions
        if length == max_positions:
            return f"the model's --max-target-positions {max_positions}"
        scaled = f"--max-len-a {search.max_len_a:g} times the source's length, plus "
        return f"{scaled * bool(search.max_len_a)}--max-len-b {search.max_len_b}"

    def _warn_of_unknowns(self, sources: list[list[int]]) -> None:
        tokens = sum(len(ids) - 1 for ids in sources)
        if self._has_warned_of_unknowns or tokens < MIN_TOKENS_TO_JUDGE:
            return
        if (share := measure_unknown_share(sources, self._special_ids)) > MAX_UNKNOWN_SHARE:
            self._has_warned_of_unknowns = True
            logger.warning(
                f"{share:.0%} of the input's tokens are unknown to the model. Check the language, "
                "and that the text is split as in training: --tokenizer and --bpe do that."
            )


def format_numbers(noun: str, numbers: Iterable[int]) -> str:
    """Return "line 3", or "lines 3, 5, 8" with a bounded number of them."""
    ordered = sorted(set(numbers))
    shown = ", ".join(map(str, ordered[:_NUMBERS_SHOWN]))
    more = len(ordered) - _NUMBERS_SHOWN
    return f"{noun}{'s' * (len(ordered) > 1)} {shown}{f' and {more:,} more' * (more > 0)}"
