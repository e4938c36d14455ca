"""This module translates whole lines, by searching their segments and combining the results."""

import heapq
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from mtdist.decoding.beam_search import Hypothesis
from mtdist.decoding.searcher import Searcher, SearchResult, format_numbers
from mtdist.errors import DataError
from mtdist.text.raw.segments import Segment, Segmenter
from mtdist.text.raw.sentences import join_sentences

logger = logging.getLogger(__name__)


class Translation(NamedTuple):
    """This tuple holds one translation of a line."""

    text: str
    score: float
    """The search's score, in natural logarithms. For several sentences it is the mean of theirs,
    weighted by their sources' lengths, or the sum if the scores are `unnormalized`."""


class LineSearch:
    """This class translates one buffer of `lines`, whose keys are their line numbers.

    It calls `advance` with each count of lines that it has finished.
    """

    def __init__(
        self,
        searcher: Searcher,
        segmenter: Segmenter,
        lines: Mapping[int, str],
        advance: Callable[[int], None],
    ) -> None:
        self._searcher, self._segmenter, self._advance = searcher, segmenter, advance
        self._segments: dict[int, list[Segment]] = {}
        self._error: DataError | None = None
        for number, line in lines.items():
            try:
                self._segments[number] = segmenter.segment_line(line)
            except DataError as error:  # which waits until the earlier lines are done
                self._error = DataError(f"Line {number}: {error}")
                break
        self._pending: list[tuple[int, Segment]] = []
        self._unfinished = dict.fromkeys(lines, 0)  # how many segments of each line
        self._found: dict[Segment, list[Hypothesis]] = {}
        for number, segments in self._segments.items():
            self._add_pending(number, segments)

    def run(self, count: int, sums_scores: bool) -> Iterator[list[Translation]]:
        """Yield each line's `count` best translations as soon as all earlier lines are done."""
        self._warn_of_unreadable_lines()
        results = self._searcher.warn_of_length_limit(self._search(), "line")
        for number, segments in self._segments.items():
            while self._unfinished[number]:
                next(results)
            yield self._combine(segments, count, sums_scores)
        next(results, None)  # the search logs its warnings when it is exhausted
        if self._error:
            raise self._error

    def _add_pending(self, number: int, segments: list[Segment]) -> None:
        added = [(number, segment) for segment in segments if segment.source]
        self._pending += added
        self._unfinished[number] += len(added)
        self._advance(not self._unfinished[number])

    def _search(self) -> Iterator[SearchResult]:
        """Yield each segment's result. One that reaches the length limit goes again, in parts."""
        while self._pending:
            batch, self._pending = self._pending, []
            sources, numbers = [s.source for _, s in batch], [number for number, _ in batch]
            tags, suffix = self._segmenter.target_prefix, self._segmenter.frame.suffix
            for result in self._searcher.search_segments(sources, numbers, tags, len(suffix)):
                number, segment = batch[result.index]
                self._unfinished[number] -= 1
                is_cut = result.hypotheses[0].reached_limit
                parts = self._segmenter.shorten(segment) if is_cut else []
                self._add_pending(number, parts)
                if parts:
                    place = self._segments[number].index(segment)
                    self._segments[number][place : place + 1] = parts
                else:
                    self._found[segment] = result.hypotheses
                    yield replace(result, index=number)

    def _combine(self, segments: list[Segment], count: int, sums_scores: bool) -> list[Translation]:
        """Return the best ways to choose one hypothesis for each of a line's segments."""
        total_tokens = sum(len(segment.source) for segment in segments)
        best: list[tuple[float, tuple[str, ...]]] = [(0.0, ())]
        for segment in segments:
            options = [(0.0, self._segmenter.decode(segment))] if not segment.source else []
            for found in self._found.pop(segment, [])[:count]:
                weight = 1 if sums_scores else len(segment.source) / total_tokens
                options.append(
                    (weight * found.score, self._segmenter.decode(segment, found.tokens))
                )
            longer = ((s + added, (*texts, text)) for s, texts in best for added, text in options)
            best = heapq.nlargest(count, longer, key=lambda candidate: candidate[0])
        return [Translation(join_sentences(texts), score) for score, texts in best]

    def _warn_of_unreadable_lines(self) -> None:
        is_unreadable = self._segmenter.is_unreadable
        if numbers := [n for n, line in self._segments.items() if any(map(is_unreadable, line))]:
            logger.warning(
                "The model cannot read some characters or words, which may be missing or "
                f"untranslated ({format_numbers('line', numbers)})."
            )
