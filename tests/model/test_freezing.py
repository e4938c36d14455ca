import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mtdist.model.cpu import linear
from mtdist.model.loss import compute_output_loss
from tests.support.models import CPU, random_model, random_sentences

SOURCE, TARGET = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
OUTPUT, POSITIONS = "decoder.output_projection.weight", "encoder.embed_positions.weight"
TIED = {"share_all_embeddings": True}


@pytest.mark.parametrize(
    ("part", "shape", "prefixes"),
    [
        ("embeddings", {"encoder_learned_pos": True}, (SOURCE, TARGET, OUTPUT, POSITIONS)),
        ("embeddings", TIED, SOURCE),
        ("encoder", {}, "encoder."),
        ("encoder", TIED, "encoder."),
        ("decoder", {}, "decoder."),
        ("decoder", TIED, ("decoder.", SOURCE)),
    ],
)
def test_a_part_is_frozen_with_every_matrix_that_it_shares(part, shape, prefixes):
    model = random_model(**shape)
    model.freeze([part])
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad != name.startswith(prefixes), name


@pytest.mark.parametrize("part", ["embeddings", "encoder", "decoder"])
@pytest.mark.parametrize("kernels", ["fp32", "bf16", "oneDNN"])
def test_freezing_leaves_the_other_gradients_as_they_were(monkeypatch, part, kernels):
    if kernels == "oneDNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(linear, "_onednn_beats_mkl", lambda: kernels == "oneDNN")
    monkeypatch.setattr(linear, "_MIN_ONEDNN_PRODUCT", 0)
    dtype = torch.bfloat16 if kernels == "bf16" else torch.float32
    whole, frozen = (random_model().to(dtype) for _ in range(2))
    frozen.freeze([part])
    for model in (whole, frozen):
        model(model.make_batch(*[random_sentences(9, seed=1)] * 2, CPU), 0.1).smoothed.backward()
    for found, expected in zip(frozen.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad if found.requires_grad else None)


@pytest.mark.parametrize(("is_trained", "products"), [(True, 3), (False, 2)])
def test_the_loss_builds_no_gradient_for_a_frozen_output_layer(is_trained, products):
    hidden = torch.randn(64, 8, requires_grad=True)
    weight = torch.randn(50, 8, requires_grad=is_trained)
    with FlopCounterMode(display=False) as counter:
        compute_output_loss(hidden, weight, torch.arange(64) % 50, 0.1).smoothed.backward()
    assert counter.get_total_flops() == products * 2 * 64 * 8 * 50
