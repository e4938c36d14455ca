from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.exc import GPUTooOldForTriton

from mtdist.cluster.worker.group import Group
from mtdist.config.sections.parallel import LinkConfig, ParallelConfig
from mtdist.model.native.packing import pack_pairs
from mtdist.training.parallel.parallelize import parallelize
from tests.support.models import CPU, random_model, random_sentences


def compiled_model(monkeypatch, backend, device, dtype):
    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model = random_model(dropout=0.1, attention_dropout=0.1).to(device)
    parallelize(model, ParallelConfig(compile=True), LinkConfig(), device, dtype, Group())
    return model


def test_on_a_gpus_path_each_kind_of_layer_is_one_graph_for_batches_of_any_shape(monkeypatch):
    # The meta device takes every branch that a GPU takes, SDPA among them.
    model = compiled_model(monkeypatch, "eager", torch.device("meta"), torch.bfloat16)
    for count, longest in ((30, 12), (7, 40), (90, 5)):
        sides = (random_sentences(count, seed, longest) for seed in (1, 2))
        model(pack_pairs(*sides, model.device))
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 3  # the probe, the encoder's and the decoder's


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_inductor_compiles_a_layer_once_and_gives_its_gradients(monkeypatch):
    def compute_gradients(compiles):
        model = random_model(encoder_layers=1, decoder_layers=1, share_all_embeddings=True)
        # One encoder layer has attention, packing and a feed-forward block, and compiles fastest.
        monkeypatch.setattr(model, "layers", lambda: list(model.encoder.layers))
        config = ParallelConfig(compile=compiles)
        _, gradients = parallelize(model, config, LinkConfig(), CPU, torch.float32, Group())
        for count, longest in ((30, 12), (7, 40)):
            sides = (random_sentences(count, seed, longest) for seed in (1, 2))
            gradients.add(model(model.make_batch(*sides, CPU)).smoothed, is_last=False)
        return gradients.total

    torch.compiler.reset()
    counters.clear()
    torch.testing.assert_close(
        compute_gradients(True), compute_gradients(False), rtol=1e-3, atol=1e-3
    )
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 2  # the probe's and the layer's


def test_a_card_that_cannot_compile_trains_without_and_says_why(monkeypatch, caplog):
    def too_old(*_):
        card = type("Card", (), {"name": "GeForce GTX 1080 Ti", "major": 6, "minor": 1})
        raise GPUTooOldForTriton(card, None)

    model = compiled_model(monkeypatch, too_old, CPU, torch.float32)
    assert "without --compile" in caplog.messages[-1]
    assert "GTX 1080 Ti which is too old" in caplog.messages[-1]
    assert model(pack_pairs(*[random_sentences(5, seed=1)] * 2, CPU)).smoothed.isfinite()


def test_the_note_quotes_the_compilers_error_and_not_its_wrapper(monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("Failed to find C compiler.\nMore advice.")

    compiled_model(monkeypatch, broken, CPU, torch.float32)
    assert caplog.messages[-1].endswith("Failed to find C compiler.")
