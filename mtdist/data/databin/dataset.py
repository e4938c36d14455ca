"""This module presents a data-bin, or several that are used as shards, as the data of a run."""

from collections.abc import Sequence
from pathlib import Path

from mtdist.config.sections.data import BatchConfig, DataBinConfig
from mtdist.data.corpus import Dataset, Digest, ParallelCorpus
from mtdist.data.databin.reader import DataBin
from mtdist.data.digest import compute_digests


class DataBinDataset(Dataset):
    """Each shard is a data-bin. The first supplies the tokenizer and the validation splits."""

    def __init__(
        self, config: DataBinConfig, batches: BatchConfig, valid_subsets: Sequence[str]
    ) -> None:
        self._config, self._batches, self._valid_subsets = config, batches, valid_subsets
        self._first = DataBin(config)
        self._split_files = {0: self._first.split_files}
        self.tokenizer = self._first.tokenizer
        self.shard_locations = [str(folder) for folder in config.shards]

    def open_training_corpus(self, shard: int) -> ParallelCorpus:
        data_bin = DataBin(self._config, self.tokenizer, shard) if shard else self._first
        self._split_files[shard] = data_bin.split_files
        return data_bin.open_training_corpus(
            self._batches.train_subset, self._batches.upsample_primary
        )

    def open_validation_corpora(self) -> list[ParallelCorpus]:
        return [self._first.open_split(name) for name in self._valid_subsets]

    def list_opened_files(self) -> list[list[Path]]:
        first, *others = (list(files) for _, files in sorted(self._split_files.items()))
        return [[*first, *self._first.tokenizer_files], *others]

    def compute_digests(self, corpus: ParallelCorpus) -> list[Digest]:
        return list(compute_digests(corpus, self.tokenizer))
