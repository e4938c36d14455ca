import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mtdist.model.cpu_kernels import Dropout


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
