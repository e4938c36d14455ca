"""These tests compare each C++ kernel with plain torch in float64, for every width of vector."""

import platform
from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from mtdist.decoding.beam_search import _Beams, _pick_best_candidates
from mtdist.model.cpu import library
from mtdist.model.cpu.attention import attend_in_spans, attend_scattered
from mtdist.model.cpu.dropout import Dropout
from mtdist.model.cpu.linear import Ending
from mtdist.model.cpu.norms import LayerNorm, normalize
from mtdist.model.cross_entropy import CrossEntropy, normalize_logits
from mtdist.model.native import layers
from mtdist.model.native.packing import pack
from tests.support.faults.gpu_path import remove_kernels
from tests.support.models import CPU, random_model
from tests.support.requirements import needs_avx512, slow

TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 6e-3}
OLDER_CPUS = [slow("x86-64-v3"), slow("x86-64")] if platform.machine() == "x86_64" else []
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True, params=["native", *OLDER_CPUS])
def _instructions(request, monkeypatch):
    torch.manual_seed(0)
    if request.param != "native":
        flags = [flag.replace("native", request.param) for flag in library._FLAGS]
        monkeypatch.setattr(library, "_FLAGS", flags)
        library._load_library.cache_clear()
    yield
    if request.param != "native":
        monkeypatch.undo()
        library._load_library.cache_clear()


def assert_same_function(kernel, plain, inputs, dtype):
    """Compare the results and the gradients."""
    outcomes = []
    for function, kind in ((kernel, dtype), (plain, torch.float64)):
        leaves = [x.to(dtype).to(kind, copy=True).requires_grad_() for x in inputs]
        torch.manual_seed(1)
        result = function(*leaves)
        grad = 1 + torch.randn(result.shape, generator=torch.Generator().manual_seed(2))
        outcomes.append([result, *torch.autograd.grad(result, leaves, grad.to(dtype).to(kind))])
    for found, exact in zip(*outcomes, strict=True):
        assert found.dtype == dtype
        assert (found - exact).norm() <= TOLERANCES[dtype] * exact.norm()


def make_spans(lengths):
    packed = pack([[5] * length for length in lengths], CPU)
    return packed.spans, len(packed.tokens)


def attend_plainly(queries, keys, values, query_spans, key_spans, heads, causal):
    contexts = []
    for (start, count), (key_start, key_count) in zip(
        query_spans.bounds, key_spans.bounds, strict=True
    ):
        own = queries[start:][:count], keys[key_start:][:key_count], values[key_start:][:key_count]
        by_head = (x.unflatten(1, (heads, -1)).transpose(0, 1) for x in own)
        context = F.scaled_dot_product_attention(*by_head, is_causal=causal)
        contexts.append(context.transpose(0, 1).flatten(1))
    return F.pad(torch.cat(contexts), (0, 0, 0, len(queries) - query_spans.end))


LENGTHS = [1, 3, 4, 5, 8, 15, 16, 17, 33, 70]


@both_dtypes
@pytest.mark.parametrize("head_width", [1, 5, 16, 40])
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
def test_attention(dtype, head_width, kind):
    heads, width, causal = 3, 3 * head_width, kind == "causal"
    query_spans, rows = make_spans(LENGTHS)
    key_spans, key_rows = make_spans([2, *LENGTHS[:0:-1]] if kind == "cross" else LENGTHS)
    shapes = [(rows, width), (key_rows, 2 * width)] if kind == "cross" else [(rows, 3 * width)]
    spans = query_spans, key_spans
    assert_same_function(
        lambda *inputs: attend_in_spans(inputs, *spans, heads, 0, causal=causal),
        lambda *inputs: attend_plainly(
            *(part for x in inputs for part in x.split(width, 1)), *spans, heads, causal
        ),
        [torch.randn(shape) for shape in shapes],
        dtype,
    )


@pytest.mark.parametrize("causal", [False, True])
def test_attention_drops_the_same_weights_in_both_passes(causal):
    length, probability = 40, 0.3
    spans, rows = make_spans([length] * 8)

    def attend(x):
        torch.manual_seed(1)
        return attend_in_spans((x,), spans, spans, 1, probability, causal=causal)

    # With a one-hot value for each key, the result is the weights themselves.
    probe = F.pad(torch.eye(length).repeat(8, 1), (2 * length, 0))
    is_kept = attend(probe).view(8, length, length) > 0
    is_seen = torch.ones_like(is_kept).tril() if causal else torch.ones_like(is_kept)
    assert is_kept[is_seen].float().mean().item() == pytest.approx(1 - probability, abs=0.02)
    assert not torch.equal(is_kept[0], is_kept[1])

    def attend_with_that_mask(x):
        queries, keys, values = x.view(8, length, -1).chunk(3, dim=2)
        scores = (queries @ keys.mT / length**0.5).where(is_seen, -torch.inf)
        return ((scores.softmax(-1) * is_kept / (1 - probability)) @ values).flatten(0, 1)

    inputs = [torch.randn(rows, 3 * length)]
    assert_same_function(attend, attend_with_that_mask, inputs, torch.float32)


def test_an_overflow_in_one_sentence_reaches_its_own_result_and_no_other():
    spans, rows = make_spans([20, 3, 9])
    x = torch.randn(rows, 24)
    x[:20] = torch.inf
    context = attend_in_spans((x.requires_grad_(),), spans, spans, 2, 0, causal=False)
    context.sum().backward()
    for result in (context, x.grad):
        assert not result[:20].isfinite().any()
        assert result[20:].isfinite().all()


@both_dtypes
@pytest.mark.parametrize(("length", "head_width"), [(1, 5), (16, 16), (37, 40)])
def test_attention_to_scattered_rows(dtype, length, head_width):
    queries, table = torch.randn(7, 2 * head_width), torch.randn(50, 4 * head_width)
    rows = torch.randint(50, (7, length))
    found = attend_scattered(queries.to(dtype), table.to(dtype), rows, heads=2)
    parts = queries[:, None], *table[rows].chunk(2, dim=2)
    by_head = (x.to(dtype).double().unflatten(2, (2, -1)).transpose(1, 2) for x in parts)
    exact = F.scaled_dot_product_attention(*by_head).flatten(1)
    assert (found - exact).norm() <= TOLERANCES[dtype] * exact.norm()


@both_dtypes
@pytest.mark.parametrize("shape", [(1, 3), (4096, 32), (7, 90, 45)])
def test_layer_norm_and_rms_norm(dtype, shape):
    x, weight, bias = 300 * torch.randn(shape) + 100, *torch.randn(2, shape[-1])
    assert_same_function(
        lambda *inputs: normalize(*inputs, 1e-5),
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        [x, weight, bias],
        dtype,
    )
    assert_same_function(
        lambda *inputs: normalize(*inputs, None, 1e-6),
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        [x, weight],
        dtype,
    )


def test_without_kernels_layer_norm_still_has_exact_sums(monkeypatch):
    remove_kernels(monkeypatch)
    norm = LayerNorm(32).bfloat16()
    norm(torch.randn(4096, 32).bfloat16()).sum().backward()
    assert norm.bias.grad.tolist() == [4096] * 32


@both_dtypes
@pytest.mark.parametrize("vocabulary", [2, 16, 1003])
@pytest.mark.parametrize(("smoothing", "alpha"), [(0, 0), (0.1, 0), (0.2, 2)])
def test_cross_entropy(monkeypatch, dtype, vocabulary, smoothing, alpha):
    logits = (4 * torch.randn(60, vocabulary) - 30).to(dtype)
    labels = torch.randint(vocabulary, (30,)).repeat_interleave(2)
    exact, criterion = logits.double(), CrossEntropy(smoothing, 3, alpha)
    found = criterion.differentiate(logits, labels)
    remove_kernels(monkeypatch)
    expected = criterion.differentiate(exact, labels)
    assert [x.item() for x in found] == pytest.approx([x.item() for x in expected], rel=1e-5)
    assert (logits - exact).norm() <= TOLERANCES[dtype] * exact.norm()


@pytest.mark.parametrize("vocabulary", [2, 16, 1003])
def test_log_softmax(vocabulary):
    logits = 40 * torch.randn(60, vocabulary) + 1000
    logits[:, 0] = -torch.inf
    expected = logits.double().log_softmax(-1)
    torch.testing.assert_close(normalize_logits(logits).double(), expected, rtol=1e-6, atol=1e-6)


@both_dtypes
@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_an_overflow_in_the_logits_reaches_the_loss_and_the_gradient(dtype, overflow):
    logits = torch.randn(1, 50, dtype=dtype)
    logits[0, 21] = overflow
    assert not normalize_logits(logits.clone()).isfinite().any()
    loss = CrossEntropy(0, 1, 0).differentiate(logits, torch.tensor([3]))
    assert not loss.smoothed.isfinite()
    assert not logits.isfinite().any()


@pytest.mark.parametrize("probability", [1e-6, 0.01, 0.1, 0.3, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(probability):
    result = Dropout(probability)(torch.ones(1001, 999))
    assert (result == 0).float().mean().item() == pytest.approx(probability, abs=0.002)
    assert result[result != 0].unique().item() == pytest.approx(1 / (1 - probability))


def test_dropout_masks_are_independent_of_their_neighbours_and_of_each_other():
    first, second = (Dropout(0.5)(torch.ones(2**20)) - 1 for _ in range(2))
    for other in (second, *(first.roll(shift) for shift in (1, 2, 16, 192, 512, 2**15, 2**16))):
        assert (first * other).mean().abs() < 0.005


def test_dropout_rests_in_evaluation():
    x = torch.randn(5, 5)
    assert Dropout(0.5).eval()(x) is x


@both_dtypes
def test_dropout_has_one_mask_in_every_precision_and_when_recomputed(dtype):
    torch.manual_seed(1)
    mask = Dropout(0.3)(torch.ones(33, 7))
    assert_same_function(
        lambda *inputs: checkpoint(Dropout(0.3), *inputs, use_reentrant=False),
        lambda x, residual: x * mask + residual,
        torch.randn(2, 33, 7),
        dtype,
    )


ENDINGS = {
    Ending.STORE: lambda y, before: y,
    Ending.ADD: torch.add,
    Ending.RELU: lambda y, before: y.relu(),
    Ending.GELU: lambda y, before: F.gelu(y),
}


def on_avx512(test):
    return needs_avx512(pytest.mark.parametrize("_instructions", ["native"], indirect=True)(test))


def apply_linear_kernel(x, weight, bias, before, ending):
    result = before.clone()
    library.call_kernel("linear", x.dtype, x, weight, bias, result, *x.shape, len(weight), ending)
    return result


@on_avx512
@pytest.mark.parametrize("ending", Ending, ids=lambda ending: ending.name)
@pytest.mark.parametrize("threads", [1, 5])
def test_the_linear_layer_of_decoding(ending, threads):
    torch.set_num_threads(threads)
    for rows, inputs, outputs in product([1, 16, 17, 41], [1, 17, 192, 1601], [1, 47, 49, 600]):
        x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs) * 2 / inputs**0.5
        bias, before = torch.randn(outputs), torch.randn(rows, outputs)
        exact = ENDINGS[ending](F.linear(x.double(), weight.double(), bias.double()), before)
        found = apply_linear_kernel(x, weight, bias, before, ending)
        torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=2e-5)


@on_avx512
@pytest.mark.parametrize("ending", [Ending.RELU, Ending.GELU], ids=lambda ending: ending.name)
def test_an_activation_is_exact_over_its_whole_range_and_keeps_a_nan(ending):
    x = torch.cat([torch.linspace(-15, 15, 3001), torch.tensor([-1e30, 1e30, torch.nan])])[:, None]
    found = apply_linear_kernel(x, torch.ones(1, 1), None, x, ending)
    exact = ENDINGS[ending](x.double(), None)
    torch.testing.assert_close(found.double(), exact, rtol=3e-7, atol=5e-7, equal_nan=True)


@on_avx512
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_search_takes_each_layers_step_in_one_call(activation):
    model = random_model(activation_fn=activation).eval()
    with torch.inference_mode(), mock.patch.object(layers, "call_kernel") as call:
        model.decode_step(torch.tensor([2]), model.start_decoding([[5, 2]]))
    assert call.call_count == len(model.decoder.layers)


def test_no_result_depends_on_the_number_of_threads():
    spans, rows = make_spans([20] * 100)
    x, norm, outcomes = torch.randn(rows, 96, requires_grad=True), LayerNorm(96), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        y = attend_in_spans((Dropout(0.1)(norm(x)),), spans, spans, 2, 0.1, causal=True)
        outcomes.append([y, *torch.autograd.grad(y, [x, norm.weight], y)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize(("beam", "vocabulary"), [(1, 3), (1, 130), (5, 7), (5, 1000), (32, 257)])
def test_the_best_candidates_are_those_of_topk(beam, vocabulary):
    scores, totals = torch.randn(9, beam, vocabulary), torch.randn(9, beam)
    scores[0, :, 1:] = scores[1] = totals[2, 1:] = -torch.inf  # too few candidates are left
    scores[3] = scores[3].sort().values  # each displaces the last
    chosen = _pick_best_candidates(scores, _Beams(None, None, totals), beam, pad=0)
    sums = (scores + totals[..., None]).flatten(1)
    assert torch.equal(sums.gather(1, chosen), sums.topk(min(2 * beam, sums.size(1))).values)
    assert all(len(set(row)) == len(row) for row in chosen.tolist())
