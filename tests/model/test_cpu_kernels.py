import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mtdist.model.cpu_kernels import Dropout, LayerNorm, normalize_rms, scaled_softmax


@pytest.mark.parametrize("probability", [1e-6, 0.01, 0.1, 0.3, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(probability):
    torch.manual_seed(0)
    result = Dropout(probability)(torch.ones(1001, 999))
    assert (result == 0).float().mean().item() == pytest.approx(probability, abs=0.002)
    assert result[result != 0].unique().item() == pytest.approx(1 / (1 - probability))
    # Each 64-bit draw serves four elements, and no quarter of it may be biased.
    for lane in result.flatten()[:-3].view(-1, 4).T:
        assert (lane == 0).float().mean().item() == pytest.approx(probability, abs=0.004)


def test_dropout_rests_in_evaluation():
    x = torch.randn(5, 5)
    assert Dropout(0.5).eval()(x) is x


def test_dropout_draws_the_same_mask_when_recomputed():
    x = torch.ones(50, 50, requires_grad=True)
    result = checkpoint(Dropout(0.5), x, use_reentrant=False)
    result.sum().backward()
    assert torch.equal(x.grad, result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dropout_in_16_bits_has_the_mask_of_32(dtype):
    results = []
    for kind in (dtype, torch.float32):
        torch.manual_seed(0)
        results.append(Dropout(0.3)(torch.ones(33, 7, dtype=kind)))
    assert torch.equal(results[0], results[1].to(dtype))


@pytest.mark.parametrize(("batch", "columns"), [(100, 7), (3, 7), (100, 70)])
def test_softmax_is_the_same_in_either_layout(batch, columns):
    scores = torch.randn(batch, 5, columns, dtype=torch.float64, requires_grad=True)
    bias, grad = torch.randn(batch, 1, columns, dtype=torch.float64), torch.randn_like(scores)
    bias[::2, :, -1] = -torch.inf
    found, expected = scaled_softmax(scores, 0.3, bias), (scores * 0.3 + bias).softmax(-1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, scores, grad) for y in (found, expected)))


def test_layer_norm_in_bf16_has_exact_sums_and_keeps_only_its_input():
    torch.manual_seed(0)
    x, grad = torch.randn(4096, 32).bfloat16(), (1 + torch.randn(4096, 32)).bfloat16()
    norm = LayerNorm(32).bfloat16()
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)

    def gradients(dtype):
        rows, saved = x.to(dtype).requires_grad_(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            result = norm.to(dtype)(rows)
        assert sum(tensor.shape == x.shape for tensor in saved) == 1
        return result, *torch.autograd.grad(result, [rows, *norm.parameters()], grad.to(dtype))

    for found, exact in zip(gradients(torch.bfloat16), gradients(torch.float64), strict=True):
        assert (found - exact).norm() < 0.01 * exact.norm()


def test_rms_norm_in_bf16_stays_near_the_exact_one():
    torch.manual_seed(0)
    x, weight, grad = 300 * torch.randn(7, 90, 64) + 100, torch.randn(64), torch.randn(7, 90, 64)
    results = []
    for dtype, normalize in (
        (torch.bfloat16, normalize_rms),
        (torch.float64, lambda x, weight, eps: torch.rms_norm(x, [64], weight, eps)),
    ):
        inputs = [each.bfloat16().to(dtype).requires_grad_() for each in (x, weight)]
        result = normalize(*inputs, 1e-6)
        results.append([result, *torch.autograd.grad(result, inputs, grad.to(dtype))])
    for found, exact in zip(*results, strict=True):
        assert (found - exact).norm() < 0.01 * exact.norm()
