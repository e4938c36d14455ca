"""Models made ready to decode any number of sentences of ids, within the memory that there is."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from mtdist.config.decoding import DecodingConfig
from mtdist.data.indexed import Indices
from mtdist.decoding.batches import batch_limits, batch_lines, shuffled
from mtdist.decoding.beam_search import Hypothesis, beam_search, score_references
from mtdist.decoding.ensemble import Ensemble
from mtdist.decoding.memory import Slicer
from mtdist.model.packing import Sentences
from mtdist.text.dictionary import EOS, UNK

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

    def search_lines(self, sources: list[list[int]]) -> Iterator[Decoded]:
        """Batch and translate what a user typed or piped in. Short sentences come out first."""
        self._warn_of_unknowns(sources)
        lengths = np.fromiter(map(len, sources), np.int64).clip(max=self.max_source_positions)
        order = shuffled(len(sources), _FAIRSEQS_SEED_FOR_LINES)
        return self.search(sources, batch_lines(lengths, order, batch_limits(self._config)))

    def search(
        self,
        sources: Sentences,
        batches: Iterable[Indices],
        prefix_of: Callable[[int], Indices] | None = None,
    ) -> Iterator[Decoded]:
        def decode(part: Indices, read: Sentences, width: int) -> Found:
            return beam_search(
                self._ensemble,
                read,
                self._config.search,
                prefixes=[*map(prefix_of, part)] if prefix_of else None,
                source_width=width,
                generator=self._generator,
            )

        return self._decode(decode, sources, batches)

    def score(
        self, sources: Sentences, batches: Iterable[Indices], references: Sentences
    ) -> Iterator[Decoded]:
        def decode(part: Indices, read: Sentences, width: int) -> Found:
            return score_references(self._ensemble, read, [references[index] for index in part])

        return self._decode(decode, sources, batches)

    def _decode(
        self,
        decode: Callable[[Indices, Sentences, int], Found],
        sources: Sentences,
        batches: Iterable[Indices],
    ) -> Iterator[Decoded]:
        def timed(read: dict[int, list[int]], width: int, part: Indices) -> list[Decoded]:
            started = time.perf_counter()
            found = decode(part, [read[index] for index in part], width)
            seconds = (time.perf_counter() - started) / len(part)
            results = zip(part.tolist(), found, strict=True)
            return [Decoded(index, read[index], best, seconds) for index, best in results]

        limit, total, too_long, cut_short = self.max_source_positions, 0, 0, 0
        for batch in batches:
            whole = {index: sources[index] for index in batch.tolist()}
            read = {i: [*map(int, ids[:-1][: limit - 1]), EOS] for i, ids in whole.items()}
            total += len(batch)
            too_long += sum(len(ids) > limit for ids in whole.values())
            width = max(map(len, read.values()))
            for results in self._slicer.run(partial(timed, read, width), batch, width):
                cut_short += sum(result.hypotheses[0].reached_limit for result in results)
                yield from results
        if too_long:
            logger.warning(
                f"{too_long} of {total} sentences are cut to the limit of {limit} source tokens. "
                "Split long lines into sentences."
            )
        if cut_short:
            logger.warning(
                f"{cut_short} of {total} translations were cut at the length limit, which "
                "--max-len-a and --max-len-b set, up to the model's "
                f"{self._ensemble.max_target_positions} tokens."
            )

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
