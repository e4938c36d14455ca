"""These tests compare products in int8 with exact ones."""

import copy
from itertools import product

import pytest
import torch

from mtdist.model.cpu import int8
from mtdist.model.cpu.linear import Linear, use_int8
from tests.support.models import CPU, random_model, random_sentences
from tests.support.requirements import needs_int8

pytestmark = needs_int8
ORIENTATIONS = list(product([False, True], repeat=2))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def lay_out(matrix, is_transposed):
    return matrix.bfloat16().T.contiguous().T if is_transposed else matrix.bfloat16()


def measure_error(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(("left", "right"), ORIENTATIONS)
@pytest.mark.parametrize("threads", [1, 3])
def test_whole_numbers_multiply_exactly_in_every_shape(left, right, threads):
    torch.set_num_threads(threads)
    depths = [1, 2, 3, 4, 5, 31, 33, 255, 256, 257, 600]
    for rows, depth, columns in product([1, 9, 17, 200], depths, [1, 16, 47, 65]):
        # Each block's values are 0 and its largest magnitude, which int8 holds exactly.
        a = torch.randint(-1, 2, (rows, depth)) * torch.randint(1, 4, (rows, 1))
        b = torch.randint(-1, 2, (depth, columns)) * torch.randint(1, 4, (1, columns))
        bias, sums = torch.randint(-9, 10, (columns,)), torch.full((rows,), torch.nan)
        found = int8.multiply(lay_out(a, left), lay_out(b, right), bias.bfloat16(), row_sums=sums)
        torch.testing.assert_close(found.float(), (a @ b + bias).float(), rtol=2**-7, atol=0.01)
        torch.testing.assert_close(sums, a.sum(1).float(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("left", "right"), ORIENTATIONS)
@pytest.mark.parametrize("is_gradient", [False, True])
def test_every_row_and_column_is_within_three_percent(left, right, is_gradient):
    row_scales, column_scales = torch.logspace(-20, 10, 70)[:, None], torch.logspace(-6, 6, 90)
    a = lay_out(torch.randn(70, 700) * row_scales, left)
    b = lay_out(torch.randn(700, 90) * column_scales, right)
    found = int8.multiply(a, b, is_gradient=is_gradient).double() / row_scales / column_scales
    exact = a.double() @ b.double() / row_scales / column_scales
    for side in (0, 1):
        assert ((found - exact).norm(dim=side) < 0.03 * exact.norm(dim=side)).all()


def test_a_matrix_with_gaps_in_both_directions():
    a, b = torch.randn(20, 80).bfloat16()[:, ::2], torch.randn(1, 1).bfloat16().expand(40, 30)
    assert measure_error(int8.multiply(a, b), a.double() @ b.double()) < 0.02


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("small", [-1e-4, 1e-3])
def test_a_gradient_keeps_values_far_below_one_step(is_transposed, small):
    a = torch.full((20, 256), small)
    a[:, 0] = 1
    a, b = lay_out(a, is_transposed), torch.ones(256, 1).bfloat16()
    b[0] = 0
    assert not int8.multiply(a, b).any()
    draws = torch.cat([int8.multiply(a, b, is_gradient=True) for _ in range(1500)], dim=1)
    assert draws.float().mean(1).tolist() == pytest.approx([255 * small] * 20, rel=0.1)


@pytest.mark.parametrize(("left", "right"), ORIENTATIONS)
@pytest.mark.parametrize("overflow", [torch.inf, -torch.inf, torch.nan])
def test_an_overflow_reaches_exactly_its_row_and_its_column(left, right, overflow):
    a, b = torch.randn(20, 300), torch.randn(300, 20)
    a[3, 7] = b[290, 18] = overflow
    a[5] = 0
    found = int8.multiply(lay_out(a, left), lay_out(b, right), is_gradient=True)
    assert torch.equal(found.isfinite(), (a @ b).isfinite())
    assert not found[5, :18].any()


def test_the_result_does_not_depend_on_the_number_of_threads():
    a, b, results = torch.randn(600, 200).bfloat16(), torch.randn(600, 70).bfloat16(), []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        results.append(int8.multiply(a.T, b, is_gradient=True))
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_linear_layer_without_a_bias():
    layer, x = Linear(30, 20, bias=False).bfloat16(), torch.randn(9, 30).bfloat16()
    use_int8(layer)
    layer(x).sum().backward()
    assert measure_error(layer.weight.grad, x.double().sum(0).expand(20, -1)) < 0.03


@pytest.mark.parametrize("frozen", [[], ["encoder"], ["embeddings"]], ids=str)
def test_a_models_loss_and_gradients_stay_close(frozen):
    exact = random_model(activation_fn="gelu", encoder_normalize_before=True)
    exact.freeze(frozen)
    plain, rounded = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    use_int8(rounded)
    sources, targets = (random_sentences(100, seed=seed) * 2 for seed in (1, 2))
    losses = []
    for model in (exact, plain, rounded):
        loss = model(model.make_batch(sources, targets, CPU), 0.1, rdrop_alpha=2).smoothed
        loss.backward()
        losses.append(loss.item())
    assert losses[1] != losses[2] == pytest.approx(losses[0], rel=2e-3)
    for expected, found in zip(exact.parameters(), rounded.parameters(), strict=True):
        if expected.requires_grad:
            assert measure_error(found.grad, expected.grad) < 0.1
        else:
            assert found.grad is None
