"""Training reads its data through `Dataset`, whatever the format."""

import shutil
from dataclasses import replace

import numpy as np

import mtdist.training.data
from mtdist import load_config
from mtdist.data.corpus import Sentences
from mtdist.data.databin.dataset import DataBinDataset
from mtdist.training.data import TrainingData


class InMemory(Sentences):
    def __init__(self, stored):
        self._sentences, self.checksum = list(stored), stored.checksum
        self.lengths = np.array([len(ids) for ids in self._sentences], np.int32)

    def __getitem__(self, index):
        return self._sentences[index]


class InMemoryDataset(DataBinDataset):
    def open_training_corpus(self, shard):
        corpus = super().open_training_corpus(shard)
        return replace(corpus, source=InMemory(corpus.source), target=InMemory(corpus.target))


def test_sentences_without_files_give_the_same_summary_and_batches(toy_bin, monkeypatch):
    def describe():
        data = TrainingData(config)
        batches = data.plan(1).make_micro_batches(data.open_corpus(1), 1)
        sources, _ = data.open_corpus(1).take(batches[0])
        return data.summarize(with_digest=True), [ids.tolist() for ids in sources]

    config = load_config(data=toy_bin, encoder_layers=1)
    expected = describe()
    dataset = InMemoryDataset(config.data_bin, config.batches, ["valid"])
    monkeypatch.setattr(mtdist.training.data, "open_dataset", lambda config: dataset)
    assert describe() == expected


def test_only_the_first_shard_lists_the_tokenizer_and_validation_files(toy_bin, tmp_path):
    second = shutil.copytree(toy_bin, tmp_path / "second")
    files = (
        TrainingData(load_config(data=f"{toy_bin}:{second}", encoder_layers=1)).summarize().files
    )
    patterns = ("train.*", "valid.*", "dict.*", "spm.*")
    assert sorted(files[0]) == sorted(path for each in patterns for path in toy_bin.glob(each))
    assert sorted(files[1]) == sorted(second.glob("train.*"))
