"""This module replaces the torch CPU kernels that are slow or inexact. GPUs use torch's own."""

import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdist.torch_internals import (
    has_onednn_linear,
    layer_norm_backward,
    layer_norm_forward,
    onednn_linear,
)

# oneDNN generates code for each new shape, which takes longer than a small product does.
_MIN_ONEDNN_PRODUCT = 2**24
_LONG_ROW = 64
_SIMD_FLOATS = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


@cache
def _onednn_beats_mkl() -> bool:
    """Tell whether this is an AMD CPU with AVX-512, which torch's MKL uses at half its speed."""
    cpuinfo = Path("/proc/cpuinfo")
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and has_onednn_linear()
        and cpuinfo.exists()
        and "AuthenticAMD" in cpuinfo.read_text()
    )


def is_eager_cpu(x: Tensor) -> bool:
    """Tell whether `x` is on the CPU outside torch.compile, which writes its own kernels."""
    return x.is_cpu and not torch.compiler.is_compiling()


def _should_use_onednn(x: Tensor, outputs: int) -> bool:
    """Tell whether oneDNN is faster at multiplying `x` by a matrix of `outputs` columns."""
    if not (is_eager_cpu(x) and x.dtype == torch.float32 and torch.backends.mkldnn.enabled):
        return False
    return x.numel() * outputs >= _MIN_ONEDNN_PRODUCT and _onednn_beats_mkl()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` for two matrices, outside autograd."""
    if not _should_use_onednn(a, b.size(1)):
        return a @ b
    # oneDNN copies a transposed left side, so let that be the smaller of the two.
    if not a.is_contiguous() and b.numel() < a.numel():
        return onednn_linear(b.T, a).T
    return onednn_linear(a, b.T)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        return (
            matmul(grad, weight) if needs_x_grad else None,
            matmul(grad.T, x) if needs_weight_grad else None,
            grad.sum(0) if needs_bias_grad else None,
        )


class Linear(nn.Linear):
    """This linear layer takes [rows, features], and uses oneDNN where that is faster."""

    def forward(self, x: Tensor) -> Tensor:
        project = _OneDnnLinear.apply if _should_use_onednn(x, self.out_features) else F.linear
        result: Tensor = project(x, self.weight, self.bias)
        return result


class _Transpose(torch.autograd.Function):
    """This transposition copies in backward too, since the next kernel is slow on a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.T.contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.T.contiguous()


def scaled_softmax(scores: Tensor, scale: float, bias: Tensor) -> Tensor:
    """Return `softmax(scores * scale + bias)` over the last of [batch, rows, columns].

    torch vectorises along the innermost dimension, and a short sentence does not fill a SIMD
    register. With the batch innermost, softmax is six times as fast, both transpositions included.
    Without a backward pass, transposing pays only for the shortest rows.
    """
    batch, rows, columns = scores.shape
    long_row = _LONG_ROW if torch.is_grad_enabled() else _SIMD_FLOATS
    if not (is_eager_cpu(scores) and columns < min(batch, long_row)):
        return torch.add(bias, scores, alpha=scale).softmax(-1)
    batch_last = _Transpose.apply(scores.flatten(1)).view(rows, columns, batch)
    weights = torch.add(bias.permute(1, 2, 0).contiguous(), batch_last, alpha=scale).softmax(1)
    result: Tensor = _Transpose.apply(weights.flatten(0, 1))
    return result.view(scores.shape)


def _make_sparse_pattern(columns: Tensor, width: int, like: Tensor) -> Tensor:
    """Return a sparse matrix of zeros, with entries at the `columns` of each row."""
    starts = torch.arange(0, columns.numel() + 1, columns.size(1), device=like.device)
    values, shape = like.new_zeros(columns.numel()), (len(columns), width)
    return torch.sparse_csr_tensor(starts, columns.flatten(), values, shape, check_invariants=False)


@cache
def _silence_sparse_warnings() -> None:
    """Trigger and hide torch's one-time warnings on sparse tensors, which no user can act on."""
    one = torch.zeros(1, 1, device="cpu")
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        _make_sparse_pattern(one.long(), 1, one)


def dot_with_rows(x: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    """Return `(x @ table.T).gather(1, rows)` without computing the other products.

    The indices in each row of `rows` must be in ascending order.
    """
    _silence_sparse_warnings()
    pattern = _make_sparse_pattern(rows, len(table), x)
    products: Tensor = torch.sparse.sampled_addmm(pattern, x, table.T)
    return products.values().view(rows.shape)


def _needs_exact_sums(weight: Tensor) -> bool:
    """Tell whether torch would sum the gradient of this norm or embedding weight in 16 bits.

    torch does so on the CPU, and over a batch of bf16 rows that loses up to a third of the sum.
    """
    gets_gradient = weight.requires_grad and torch.is_grad_enabled()
    return gets_gradient and is_eager_cpu(weight) and weight.dtype != torch.float32


class _LayerNormWithExactSums(torch.autograd.Function):
    """This function normalises again in backward, to keep no second copy of the activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        result, mean, inverse_std = layer_norm_forward(x, weight, bias, eps)
        ctx.save_for_backward(x, weight, mean, inverse_std)
        ctx.eps = eps
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        x_grad = layer_norm_backward(grad, x, weight, mean, inverse_std)
        weight_grads = F.layer_norm(x, weight.shape, eps=ctx.eps).mul_(grad)
        return x_grad, weight_grads.flatten(0, -2).sum(0), grad.flatten(0, -2).sum(0), None


def apply_layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    """Apply a layer norm. Its 16-bit gradients are summed in fp32."""
    if not _needs_exact_sums(norm.weight):
        return nn.LayerNorm.forward(norm, x)
    result: Tensor = _LayerNormWithExactSums.apply(x, norm.weight, norm.bias, norm.eps)
    return result


class LayerNorm(nn.LayerNorm):
    """This layer norm sums its 16-bit gradients in fp32."""

    def forward(self, x: Tensor) -> Tensor:
        return apply_layer_norm(self, x)


class _RmsNormIn16Bits(torch.autograd.Function):
    """This function sums in fp32, as torch's reductions do, but makes no fp32 copy of its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        mean_square = x.norm(dim=-1, keepdim=True).float().square_() / x.size(-1)
        scale = mean_square.add_(eps).rsqrt_().to(x.dtype)
        normalized: Tensor = x * scale
        ctx.save_for_backward(normalized, weight, scale)
        return normalized * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        normalized, weight, scale = ctx.saved_tensors
        products: Tensor = grad * normalized
        weight_grad = products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = products.mul_(weight).sum(-1, keepdim=True).div_(-len(weight))
        return (grad * weight).addcmul_(normalized, along).mul_(scale), weight_grad, None


def normalize_rms(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Apply RMS norm to a bf16 tensor on the CPU."""
    result: Tensor = _RmsNormIn16Bits.apply(x, weight, eps)
    return result


class _LookupWithExactSums(torch.autograd.Function):
    """This function sums only the rows that were read in fp32, since a table may be very large."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_id = table.shape, padding_id
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        rows, places = ctx.saved_tensors[0].flatten().unique(return_inverse=True)
        sums = torch.zeros(len(rows), ctx.shape[1])
        sums.index_add_(0, places, grad.flatten(0, -2).float())
        table_grad = grad.new_zeros(ctx.shape).index_copy_(0, rows, sums.to(grad.dtype))
        if ctx.padding_id is not None:
            table_grad[ctx.padding_id] = 0
        return table_grad, None, None


def look_up_rows(table: Tensor, ids: Tensor, padding_id: int | None = None) -> Tensor:
    """Return the embeddings of `ids`. Their 16-bit gradient is summed in fp32."""
    if not _needs_exact_sums(table):
        return F.embedding(ids, table, padding_id)
    result: Tensor = _LookupWithExactSums.apply(table, ids, padding_id)
    return result


class Embedding(nn.Embedding):
    """This embedding has fairseq's initialisation, and sums its 16-bit gradient in fp32."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.embedding_dim**-0.5)
        if self.padding_idx is not None:
            nn.init.zeros_(self.weight[self.padding_idx])

    def forward(self, ids: Tensor) -> Tensor:
        return look_up_rows(self.weight, ids, self.padding_idx)


class Dropout(nn.Module):
    """This module applies `apply_dropout` in training."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    @property
    def active_probability(self) -> float:
        return self.probability if self.training else 0.0

    def forward(self, x: Tensor) -> Tensor:
        return apply_dropout(x, self.active_probability)


def apply_dropout(x: Tensor, probability: float) -> Tensor:
    """Apply dropout from the default generator, which activation checkpointing replays."""
    if not probability:
        return x
    return x * _draw_scaled_mask(x, probability) if is_eager_cpu(x) else F.dropout(x, probability)


def _draw_scaled_mask(x: Tensor, probability: float) -> Tensor:
    # torch draws once for each element. One 64-bit draw for four elements is far faster.
    generator = np.random.SFC64(int(torch.randint(2**63 - 1, ())))
    draws = generator.random_raw(-(-x.numel() // 4)).view(np.int16)
    levels = torch.from_numpy(draws)[: x.numel()].view(x.shape)
    threshold = max(1, int(probability * 2**16)) - 2**15
    # 1 from the threshold up, else 0. A comparison would go through bool, which is slow.
    keep = levels.clamp_(threshold - 1, threshold).sub_(threshold - 1)
    scale = x.new_tensor(1 / (1 - probability))
    if x.element_size() == keep.element_size():  # 0 or 1 times the scale's bits needs no cast
        return keep.mul_(scale.view(keep.dtype)).view(x.dtype)
    return keep.to(x.dtype).mul_(scale)
