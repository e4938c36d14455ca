"""This module opens the data of a training run, and checks it against the run's options."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values
from mtdist.config.sections.data import TRAINING_TOKENS
from mtdist.config.sections.model import ModelConfig
from mtdist.data.batching import BatchLimits, EpochPlan, find_fitting_pairs
from mtdist.data.corpus import Dataset, Digest, Indices, ParallelCorpus
from mtdist.data.databin.dataset import DataBinDataset
from mtdist.data.digest import combine_digests
from mtdist.data.prepared.dataset import PreparedDataset
from mtdist.errors import ConfigError, DataError
from mtdist.text.tokenizer import Tokenizer
from mtdist.training.reports import opening

logger = logging.getLogger(__name__)

_USABLE_PAIR_RULE = (
    "each side needs text, and must fit --max-tokens, --max-source-positions and "
    "--max-target-positions"
)


class DataSummary(NamedTuple):
    """A summary describes the data, so that a supervisor can wait without holding a file open."""

    languages: Values
    """The values of --source-lang and --target-lang, which the user may have left out."""
    facts: dict[str, str]
    """The sizes and checksums that nodes compare to know that they hold the same data."""
    files: list[list[Path]]
    """The files that the run reads, for each folder."""
    digest: Digest | None
    """The secret hash of the training data, if it was asked for."""


def open_dataset(config: TrainConfig) -> Dataset:
    """Open the corpora that the options name. No other training code knows their format."""
    if folders := config.preparation.prepared_folders:
        return PreparedDataset(folders, config.text)
    return DataBinDataset(config.data_bin, config.batches, config.validation.valid_subset)


class TrainingData:
    """This class provides the tokenizer, the corpora and the batch plans of a run.

    `expected` holds the `facts` of an earlier DataSummary. Data that differs from them is refused.
    """

    def __init__(self, config: TrainConfig, expected: Mapping[str, str] | None = None) -> None:
        self.config, batches = config, config.batches
        self._expected, self._facts = expected, dict[str, str]()
        self._dataset = open_dataset(config)
        self.tokenizer = self._dataset.tokenizer
        self.num_shards = len(self._dataset.shard_locations)
        self._current_shard: tuple[int, ParallelCorpus] | None = None
        self._record_facts(
            {"languages": self.tokenizer.languages} | self.tokenizer.compute_fingerprints()
        )
        if config.model.share_all_embeddings and not self.tokenizer.has_shared_vocabulary:
            raise ConfigError(
                "--share-all-embeddings needs one dictionary, but those in "
                f"{self._dataset.shard_locations[0]} differ. Preprocess with --joined-dictionary."
            )
        self.limits = BatchLimits.from_flags(
            batches.max_tokens,
            batches.batch_size,
            batches.required_batch_size_multiple,
            TRAINING_TOKENS,
        )
        validates = not config.validation.disable_validation
        self.valid = self._dataset.open_validation_corpora() if validates else []
        self.test = self._dataset.open_test_corpora()
        self._record_facts({f"{c.name} split": c.fingerprint for c in (*self.valid, *self.test)})

    def open_corpus(self, epoch: int) -> ParallelCorpus:
        """Return the training pairs of an epoch. Epochs use the shards in turn."""
        shard = (epoch - 1) % self.num_shards
        if self._current_shard is None or self._current_shard[0] != shard:
            corpus = self._dataset.open_training_corpus(shard)
            of_shard = f" of shard {shard + 1}" if self.num_shards > 1 else ""
            name = f"{corpus.name} split{of_shard}"
            self._record_facts({name: corpus.fingerprint}, shard)
            self._current_shard = shard, corpus
        corpus = self._current_shard[1]
        for side in (corpus.source, corpus.target):  # a plan reads their lengths
            side.require_unchanged()
        return corpus

    def plan(self, epoch: int) -> EpochPlan:
        """Return the plan that cuts an epoch's corpus into micro-batches."""
        model, tokens = self.config.model, self.limits.max_tokens
        positions = (model.max_source_positions, model.max_target_positions)
        source, target = (min(limit, tokens or limit) for limit in positions)
        fingerprint, seed = self.open_corpus(epoch).fingerprint, self.config.optimization.seed
        return EpochPlan(fingerprint, seed, self.limits, source, target)

    def summarize(self, *, with_digest: bool = False) -> DataSummary:
        """Open and summarise every shard, so that any fault shows before the run starts."""
        _require_memory_for(self.config.model, self.tokenizer)
        digests = list[Digest]()
        for epoch in range(1, self.num_shards + 1):
            corpus = self.open_corpus(epoch)
            _require_usable_pairs(len(self.plan(epoch).find_usable_pairs(corpus)), corpus)
            if with_digest:
                digests += self._dataset.compute_digests(corpus)
        files = self._dataset.list_opened_files()
        source, target = self.tokenizer.language_pairs[0]
        digest = combine_digests(digests) if digests else None
        return DataSummary(
            {"source_lang": source, "target_lang": target}, self._facts, files, digest
        )

    def _record_facts(self, facts: Mapping[str, str], shard: int = 0) -> None:
        """Record facts about data that was just opened, and refuse facts that have changed."""
        self._facts |= facts
        for name, fact in facts.items():
            if self._expected is not None and fact != self._expected.get(name):
                location = self._dataset.shard_locations[shard]
                raise DataError(
                    f"The data in {location} has changed since the run started. {name}: was "
                    f"{self._expected.get(name)}; is {fact}.\nNothing was trained on it. Give "
                    "every node the same data, and run the same command again."
                )

    def log_vocabularies_and_validation(self) -> None:
        """Log the sizes of the vocabularies and of the validation and test corpora."""
        sizes = self.tokenizer.source_size, self.tokenizer.target_size
        if self.config.is_from_text:
            opening.log_vocabulary(self.tokenizer)
        else:
            for language, size in zip(self.tokenizer.language_pairs[0], sizes, strict=True):
                logger.info("[%s] dictionary: %d types", language, size)
        model = self.config.model
        for corpus in self.valid:
            usable = find_fitting_pairs(
                corpus, model.max_source_positions, model.max_target_positions
            )
            _require_usable_pairs(len(usable), corpus)
            if self.config.is_from_text:
                opening.log_judging_set("validation", corpus, too_long=len(corpus) - len(usable))
            else:
                _log_parts(corpus)
        for corpus in self.test:
            opening.log_judging_set("test", corpus)

    def log_corpus(self, corpus: ParallelCorpus, usable: Indices) -> None:
        """Log the size of each part of `corpus`, and warn if not all its pairs are `usable`."""
        _require_usable_pairs(len(usable), corpus)
        if self.config.is_from_text:
            dropped = opening.log_epoch(corpus, usable)
        else:
            dropped = len(corpus) - len(usable)
            _log_parts(corpus)
        if dropped:
            logger.warning("%d %s pairs are left out: %s", dropped, corpus.name, _USABLE_PAIR_RULE)


def _log_parts(corpus: ParallelCorpus) -> None:
    for part in corpus.parts:
        logger.info(f"{part.location} {part.name} {part.languages} {part.size} examples")


def _require_memory_for(model: ModelConfig, tokenizer: Tokenizer) -> None:
    """Refuse a model too large for host memory, where each worker first builds it in fp32."""
    needed = 4 * model.count_matrix_weights(tokenizer.source_size, tokenizer.target_size)
    if needed > (limit := psutil.virtual_memory().total + psutil.swap_memory().total):
        raise ConfigError(
            f"The model's weights alone take {needed / 1e9:,.0f} GB, and the limit is this "
            f"machine's memory of {limit / 1e9:,.0f} GB. Check its layers and widths."
        )


def _require_usable_pairs(usable: int, corpus: ParallelCorpus) -> None:
    if not usable:
        raise DataError(f"No pair in {corpus.location} is usable: {_USABLE_PAIR_RULE}.")
