"""The data of a run, checked against its options."""

import logging
import zlib
from pathlib import Path

import numpy as np

from mtdist.config.train import TrainConfig
from mtdist.data.batching import BatchLimits, EpochPlan, batch_pairs
from mtdist.data.data_bin import DataBin, ParallelCorpus, dictionary_path, subwords_path
from mtdist.data.indexed import Indices
from mtdist.errors import ConfigError, DataError

logger = logging.getLogger(__name__)


class TrainingData:
    def __init__(self, config: TrainConfig) -> None:
        self._data_bin = data_bin = DataBin(config.data_bin)
        self.vocabularies = source, target = data_bin.vocabularies
        if config.model.share_all_embeddings and source.dictionary != target.dictionary:
            raise ConfigError(
                f"--share-all-embeddings needs one dictionary, but those in {data_bin.folder} "
                "differ. Preprocess with --joined-dictionary."
            )
        self.train = data_bin.split(config.batches.train_subset)
        if data_bin.has_split(extra := f"{self.train.name}1"):
            raise DataError(
                f"{data_bin.folder} also has a '{extra}' split, which fairseq would train on and "
                "mtdist would not. Preprocess the two texts as one."
            )
        validation = config.validation
        names = () if validation.disable_validation else validation.valid_subset
        self.valid = [data_bin.split(name) for name in names]

        batches, model = config.batches, config.model
        self._positions = (model.max_source_positions, model.max_target_positions)
        self._limits = BatchLimits(
            batches.token_limit, batches.batch_size, batches.required_batch_size_multiple
        )
        longest = (min(limit, batches.token_limit or limit) for limit in self._positions)
        self.plan = EpochPlan(
            self.train.fingerprint, config.optimization.seed, self._limits, *longest
        )
        for corpus, pairs in self._usable_pairs():
            if not len(pairs):
                raise DataError(f"No pair in {corpus.source.prefix} is usable: {self._rule()}.")

    def validation_batches(self, corpus: ParallelCorpus) -> list[Indices]:
        return batch_pairs(corpus, self._validation_pairs(corpus), self._limits)

    def fingerprints(self) -> dict[str, str]:
        """What two nodes compare to know that they hold the same data."""
        facts = {"languages": self.vocabularies.languages}
        for side, vocabulary in self.vocabularies._asdict().items():
            symbols, subwords = vocabulary.dictionary.symbols, vocabulary.subwords
            checksum = zlib.crc32("\n".join(symbols).encode())
            facts[f"{side} dictionary"] = f"{len(symbols)} types, checksum {checksum:08x}"
            if subwords:
                facts[f"{side} sentencepiece"] = f"checksum {zlib.crc32(subwords.serialized):08x}"
        return facts | {f"{c.name} split": c.fingerprint for c in (self.train, *self.valid)}

    def files(self) -> tuple[Path, ...]:
        """Those of the data-bin that this run reads."""
        folder, corpora = self._data_bin.folder, (self.train, *self.valid)
        files = [dictionary_path(folder, v.language) for v in self.vocabularies]
        files += [subwords_path(folder, v.language) for v in self.vocabularies if v.subwords]
        return (*files, *(f for c in corpora for side in (c.source, c.target) for f in side.files))

    def log_summary(self) -> None:
        for vocabulary in self.vocabularies:
            logger.info(
                "[%s] dictionary: %d types", vocabulary.language, len(vocabulary.dictionary)
            )
        folder, languages = self._data_bin.folder, self.vocabularies.languages
        for corpus, pairs in self._usable_pairs():
            logger.info("%s %s %s %d examples", folder, corpus.name, languages, len(corpus))
            if dropped := len(corpus) - len(pairs):
                logger.warning("%d %s pairs are left out: %s", dropped, corpus.name, self._rule())

    def _usable_pairs(self) -> list[tuple[ParallelCorpus, Indices]]:
        valid = [(corpus, self._validation_pairs(corpus)) for corpus in self.valid]
        return [(self.train, self.plan.usable_pairs(self.train)), *valid]

    def _validation_pairs(self, corpus: ParallelCorpus) -> Indices:
        max_source, max_target = self._positions
        fits = (corpus.source.lengths <= max_source) & (corpus.target.lengths <= max_target)
        return np.flatnonzero(fits)

    def _rule(self) -> str:
        return (
            "each side needs text, and must fit --max-tokens, --max-source-positions and "
            "--max-target-positions"
        )
