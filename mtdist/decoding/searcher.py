"""A checkpoint made ready to decode any number of sentences of ids."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mtdist.checkpoint.file import read_checkpoint
from mtdist.config.decoding import DecodingConfig
from mtdist.data.batching import BatchLimits, batch_by_length
from mtdist.data.indexed import IndexedSentences
from mtdist.decoding.beam_search import Hypothesis, beam_search
from mtdist.model.device import DTYPES, pick_device
from mtdist.model.packing import Sentences
from mtdist.text.dictionary import EOS

logger = logging.getLogger(__name__)


class Searcher:
    def __init__(self, path: Path, config: DecodingConfig) -> None:
        checkpoint = read_checkpoint(path)
        precision = config.device.precision
        dtype = DTYPES["fp32" if precision == "auto" else precision]
        self.model = checkpoint.build_model().to(pick_device(config.device), dtype)
        self.vocabularies = checkpoint.vocabularies
        self._config = config

    def search(
        self, sources: Sentences | IndexedSentences
    ) -> Iterator[tuple[int, list[Hypothesis]]]:
        """Yield each source's index and hypotheses, in batches of like lengths."""
        limit = self.model.config.max_source_positions
        lengths = np.array([len(sources[index]) for index in range(len(sources))], np.int64)
        if too_long := np.count_nonzero(lengths > limit):
            logger.warning(
                f"{too_long} of {len(sources)} sentences are cut to the model's {limit} source "
                "tokens. Split long lines into sentences."
            )
        limits = BatchLimits(self._config.max_tokens, self._config.batch_size)
        cut_short = 0
        for indices in batch_by_length(lengths.clip(max=limit), limits):
            batch = [np.append(sources[index][:-1][: limit - 1], EOS) for index in indices]
            results = beam_search(
                self.model, [s.astype(np.int64) for s in batch], self._config.search
            )
            cut_short += sum(best.reached_limit for best, *_ in results)
            yield from zip(indices.tolist(), results, strict=True)
        if cut_short:
            logger.warning(
                f"{cut_short} of {len(sources)} translations were cut at the length limit, "
                "which --max-len-a and --max-len-b set."
            )
