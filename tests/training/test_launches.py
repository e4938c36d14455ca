"""A small model on a GPU is bound by kernel launches and by waits for the device. Count both.

This is one rank. Several ranks sum their gradients in more buckets, at two launches for each.
"""

import pytest

from mtdist import load_config
from mtdist.cluster.worker.group import Group
from mtdist.training.data import TrainingData
from tests.support.like_a_gpu import META, Launches, LikeAGpu
from tests.support.steps import make_step


def count_one_update(data_bin, micro_batches, **options):
    config = load_config(data=data_bin, share_all_embeddings=True, batch_size=20, **options)
    data, group = TrainingData(config), Group()
    with META:
        step = make_step(config, data.tokenizer, group, META, "bf16")
    with LikeAGpu() as gpu, Launches() as launches:
        step(
            data.open_corpus(1),
            data.plan(1).make_micro_batches(data.open_corpus(1), 1)[:micro_batches],
        )
    return launches.counts, gpu.waits


@pytest.mark.parametrize(
    ("optimizer", "micro_batches", "most"), [("adam", 1, 400), ("adam", 3, 1180), ("muon", 1, 425)]
)
def test_an_update_waits_once_and_launches_few_kernels(toy_bin, optimizer, micro_batches, most):
    shape = {"arch": "transformer_tiny", "encoder_layers": 4, "decoder_layers": 4}
    counts, waits = count_one_update(toy_bin, micro_batches, optimizer=optimizer, **shape)
    assert waits == 1
    assert most / 2 < counts.total() <= most, counts.most_common()
