"""This module translates lines of raw text as `mtdist translate` does, shared between the ranks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from mtdist.cluster.worker.group import Group
from mtdist.config.sections.decoding import DECODING_TOKENS, SearchConfig
from mtdist.data.batching import BatchLimits, batch_by_length
from mtdist.data.corpus import Indices, ParallelCorpus, Sentences
from mtdist.decoding.beam_search import beam_search, compute_length_limit
from mtdist.decoding.fairseq_order import batch_lines, draw_order
from mtdist.decoding.sources import fit_sources, make_segmenter
from mtdist.model.protocol import TranslationModel
from mtdist.text.raw.segments import Segment, SegmentedLines, Segmenter
from mtdist.text.tokenizer import LanguagePair, Tokenizer
from mtdist.training.out_of_memory import restart_if_out_of_memory
from mtdist.training.validation.validator import map_over_ranks

_ORDER_SEED = 1  # as in `Searcher.search_segments`

_Output = tuple[list[int], bool]
"""The ids of the best hypothesis, and whether the length limit cut it."""


class _Batch(NamedTuple):
    """This tuple names the segments that are searched together."""

    sources: Sentences
    indices: Indices
    width: int
    """The source length from which the limit on the translations' length follows."""
    tags: list[int]


@dataclass(frozen=True)
class TextSearch:
    """This class searches with a model in training. Its output is the same for any world size."""

    config: SearchConfig
    splits_sentences: bool
    tokenizer: Tokenizer
    limits: BatchLimits
    group: Group
    heartbeat: Callable[[], None]

    def translate(
        self, model: TranslationModel, lines: Sequence[str], languages: LanguagePair
    ) -> list[str]:
        """Return one translation for each line. Every rank must call this."""
        segmented, found = self._segment(model, lines, languages), dict[Segment, list[int]]()
        while pending := [s for s in segmented.segments if s not in found]:
            parts = {}
            for index, (ids, is_cut) in self._search_all(
                model, pending, segmented.segmenter
            ).items():
                found[segment := pending[index]] = ids
                parts[segment] = segmented.segmenter.shorten(segment) if is_cut else []
            # A long segment whose translation reached the length limit goes again, in parts.
            shorter = [[p for s in line for p in parts.get(s) or [s]] for line in segmented.lines]
            segmented = replace(segmented, lines=shorter)
        return segmented.join([found[segment] for segment in segmented.segments])

    def dry_run(
        self, model: TranslationModel, texts: Sequence[tuple[Sequence[str], LanguagePair]]
    ) -> float:
        """Take the batch with the largest cache to its limit, and return the seconds per token."""

        def count_steps(batch: _Batch) -> int:
            return compute_length_limit(self.config, batch.width, model.max_target_positions)

        batches = [
            batch
            for segmented in (self._segment(model, *text) for text in texts)
            for batch in self._make_batches(model, segmented.segments, segmented.segmenter)
        ]
        if not batches:
            return 0.0
        batch = max(batches, key=lambda batch: len(batch.indices) * count_steps(batch))
        steps, started = count_steps(batch), time.perf_counter()
        # A later model may not stop before the length limit, so this search must not either.
        longest = replace(self.config, max_len_a=0, max_len_b=steps, min_len=steps)
        model.eval()
        replace(self, config=longest)._search(model, batch)
        model.train()
        return (time.perf_counter() - started) / (len(batch.indices) * (steps + 1))

    def _segment(
        self, model: TranslationModel, lines: Sequence[str], languages: LanguagePair
    ) -> SegmentedLines:
        positions = model.max_source_positions, model.max_target_positions
        segmenter = make_segmenter(
            self.tokenizer, languages, self.config, positions, splits=self.splits_sentences
        )
        segmented = segmenter.segment(lines)
        self.heartbeat()
        return segmented

    def _make_batches(
        self, model: TranslationModel, segments: list[Segment], segmenter: Segmenter
    ) -> list[_Batch]:
        """Return the batches of `translate`, in slices that fit the limits of validation.

        With --max-len-a a batch decides how long its translations may be, so the two must agree.
        """
        whole_sources, tags = [segment.source for segment in segments], segmenter.target_prefix
        sources = fit_sources(
            whole_sources, model.max_source_positions, len(segmenter.frame.suffix)
        )
        order = draw_order(len(sources), _ORDER_SEED)
        return [
            _Batch(sources, whole[part], int(sources.lengths[whole].max()), tags)
            for whole in batch_lines(sources, order, BatchLimits(DECODING_TOKENS))
            for part in batch_by_length(sources.lengths[whole], self.limits)
        ]

    def _search_all(
        self, model: TranslationModel, segments: list[Segment], segmenter: Segmenter
    ) -> dict[int, _Output]:
        """Return the output for each segment, by its index."""
        batches = self._make_batches(model, segments, segmenter)
        by_batch = map_over_ranks(self.group, model, partial(self._search, model), batches)
        return {
            index: output
            for batch, outputs in zip(batches, by_batch, strict=True)
            for index, output in zip(batch.indices.tolist(), outputs, strict=True)
        }

    def _search(self, model: TranslationModel, batch: _Batch) -> list[_Output]:
        sources, indices, width, tags = batch
        generator = torch.Generator(model.device).manual_seed(int(indices[0]))  # for sampling
        with restart_if_out_of_memory("validation", ParallelCorpus("", sources, sources), indices):
            found = beam_search(
                model,
                sources.take(indices),
                self.config,
                tags=tags,
                source_width=width,
                generator=generator,
            )
        self.heartbeat()
        return [(best.tokens, best.reached_limit) for best, *_ in found]
