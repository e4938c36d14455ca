"""Models made ready to decode any number of sentences of ids, within the memory that there is."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from mtdist.config.decoding import DecodingConfig
from mtdist.data.indexed import Indices, Sentences
from mtdist.decoding.batches import Truncated, batch_limits, batch_lines, shuffled
from mtdist.decoding.beam_search import Hypothesis, beam_search, score_references
from mtdist.decoding.ensemble import Ensemble
from mtdist.decoding.memory import Slicer
from mtdist.text.dictionary import UNK

logger = logging.getLogger(__name__)

_FAIRSEQS_SEED_FOR_LINES = 1
_SUSPECT_UNKNOWN_SHARE = 0.2
_TOKENS_TO_JUDGE_BY = 10

Found = list[list[Hypothesis]]


@dataclass(frozen=True)
class Decoded:
    index: int
    source: list[int]
    """As the model read it."""
    hypotheses: list[Hypothesis]
    seconds: float
    """This sentence's share of its batch's."""


class Searcher:
    def __init__(self, ensemble: Ensemble, config: DecodingConfig) -> None:
        self._ensemble, self._config = ensemble, config
        limit = ensemble.max_source_positions
        self.max_source_positions = min(limit, config.max_source_positions or limit)
        self._generator = torch.Generator(ensemble.device).manual_seed(config.seed)
        self._slicer = Slicer()
        self._has_warned_of_unknowns = False

    def search_lines(self, encoded: list[list[int]]) -> Iterator[Decoded]:
        """Batch and translate what a user typed or piped in. Short sentences come out first."""
        self._warn_of_unknowns(encoded)
        lengths = np.fromiter(map(len, encoded), np.int32)
        sources = Truncated(encoded, lengths, self.max_source_positions)
        order = shuffled(len(sources), _FAIRSEQS_SEED_FOR_LINES)
        return self.search(sources, batch_lines(sources, order, batch_limits(self._config)))

    def search(
        self,
        sources: Sentences,
        batches: Iterable[Indices],
        prefix_of: Callable[[int], Indices] | None = None,
    ) -> Iterator[Decoded]:
        def decode(part: Indices, width: int) -> Found:
            return beam_search(
                self._ensemble,
                [sources[index] for index in part],
                self._config.search,
                prefixes=[*map(prefix_of, part)] if prefix_of else None,
                source_width=width,
                generator=self._generator,
            )

        total = cut_short = 0
        for decoded in self._decode(decode, sources, batches):
            total += 1
            cut_short += decoded.hypotheses[0].reached_limit
            yield decoded
        if cut_short:
            logger.warning(
                f"{cut_short} of {total} translations were cut at the length limit, which "
                "--max-len-a and --max-len-b set, up to the model's "
                f"{self._ensemble.max_target_positions} tokens."
            )

    def score(
        self, sources: Sentences, batches: Iterable[Indices], references: Sentences
    ) -> Iterator[Decoded]:
        def decode(part: Indices, width: int) -> Found:
            sides = ([side[index] for index in part] for side in (sources, references))
            return score_references(self._ensemble, *sides)

        return self._decode(decode, sources, batches)

    def _decode(
        self,
        decode: Callable[[Indices, int], Found],
        sources: Sentences,
        batches: Iterable[Indices],
    ) -> Iterator[Decoded]:
        for batch in batches:
            started, width = time.perf_counter(), int(sources.lengths[batch].max())
            for part, found in self._slicer.run(decode, batch, width):
                seconds = (time.perf_counter() - started) / len(part)
                for index, hypotheses in zip(part.tolist(), found, strict=True):
                    yield Decoded(index, sources[index].tolist(), hypotheses, seconds)
                started = time.perf_counter()

    def _warn_of_unknowns(self, sources: list[list[int]]) -> None:
        tokens = sum(len(ids) - 1 for ids in sources)
        if self._has_warned_of_unknowns or tokens < _TOKENS_TO_JUDGE_BY:
            return
        if (share := sum(ids.count(UNK) for ids in sources) / tokens) > _SUSPECT_UNKNOWN_SHARE:
            self._has_warned_of_unknowns = True
            logger.warning(
                f"{share:.0%} of the input's tokens are unknown to the model. Check the language, "
                "and that the text is split as in training: --tokenizer and --bpe do that."
            )
