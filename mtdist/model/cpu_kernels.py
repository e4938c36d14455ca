"""Replacements for the torch CPU kernels that are slow or inexact. A GPU needs none of them."""

import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdist.text.dictionary import PAD

# oneDNN generates code for each new shape, which takes longer than a small product does.
_MIN_ONEDNN_PRODUCT = 2**24
_LONG_ROW = 64
_FLOATS_IN_A_VECTOR = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


@cache
def _onednn_beats_mkl() -> bool:
    """torch multiplies fp32 with MKL, which leaves AVX-512 unused on AMD: half the speed."""
    cpuinfo = Path("/proc/cpuinfo")
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and cpuinfo.exists()
        and "AuthenticAMD" in cpuinfo.read_text()
    )


def _is_eager_cpu(x: Tensor) -> bool:
    """The compiler writes kernels of its own."""
    return x.is_cpu and not torch.compiler.is_compiling()


def _wants_onednn(x: Tensor, outputs: int) -> bool:
    """For the product of `x` with a matrix of so many output columns."""
    if not (_is_eager_cpu(x) and x.dtype == torch.float32 and torch.backends.mkldnn.enabled):
        return False
    return x.numel() * outputs >= _MIN_ONEDNN_PRODUCT and _onednn_beats_mkl()


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, outside autograd."""
    if not _wants_onednn(a, b.size(1)):
        return a @ b
    # oneDNN copies a transposed left side, so let that be the smaller of the two.
    if not a.is_contiguous() and b.numel() < a.numel():
        return _onednn_linear(b.T, a).T
    return _onednn_linear(a, b.T)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return matmul(grad, weight), matmul(grad.T, x), grad.sum(0)


class Linear(nn.Linear):
    """For [rows, features] input."""

    def forward(self, x: Tensor) -> Tensor:
        project = _OneDnnLinear.apply if _wants_onednn(x, self.out_features) else F.linear
        result: Tensor = project(x, self.weight, self.bias)
        return result


class _Transpose(torch.autograd.Function):
    """Copies in both directions, since what reads the gradient is slow on a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.T.contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.T.contiguous()


def scaled_softmax(scores: Tensor, scale: float, bias: Tensor) -> Tensor:
    """Of `scores * scale + bias` over the last of three dimensions.

    torch vectorises along the innermost one, and a short sentence does not fill a vector. With the
    batch innermost this is six times as fast, both transpositions included. Without a backward
    pass it pays only for the shortest rows.
    """
    batch, rows, columns = scores.shape
    long_row = _LONG_ROW if torch.is_grad_enabled() else _FLOATS_IN_A_VECTOR
    if not (_is_eager_cpu(scores) and columns < min(batch, long_row)):
        return torch.add(bias, scores, alpha=scale).softmax(-1)
    turned = _Transpose.apply(scores.flatten(1)).view(rows, columns, batch)
    weights = torch.add(bias.permute(1, 2, 0).contiguous(), turned, alpha=scale).softmax(1)
    result: Tensor = _Transpose.apply(weights.flatten(0, 1))
    return result.view(scores.shape)


def _zeros_at(columns: Tensor, width: int, like: Tensor) -> Tensor:
    """A sparse matrix with an entry at the `columns` of each line."""
    starts = torch.arange(0, columns.numel() + 1, columns.size(1), device=like.device)
    values, shape = like.new_zeros(columns.numel()), (len(columns), width)
    return torch.sparse_csr_tensor(starts, columns.flatten(), values, shape, check_invariants=False)


@cache
def _use_up_sparse_warnings() -> None:
    """torch says once in a process that these are in beta and unchecked. No user can act on it."""
    one = torch.zeros(1, 1, device="cpu")
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        _zeros_at(one.long(), 1, one)


def products_with_rows(x: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    """`(x @ table.T).gather(1, rows)` without the other products. Each line of `rows` must rise."""
    _use_up_sparse_warnings()
    wanted = _zeros_at(rows, len(table), x)
    products: Tensor = torch.sparse.sampled_addmm(wanted, x, table.T)
    return products.values().view(rows.shape)


def _sums_in_16_bits(x: Tensor) -> bool:
    """On the CPU, torch sums the next two layers' parameter gradients in the input's own type.

    Over a batch of bf16 rows that loses up to a third of the sum.
    """
    return _is_eager_cpu(x) and x.dtype != torch.float32 and torch.is_grad_enabled()


class _LayerNormWithExactSums(torch.autograd.Function):
    """Normalises again in backward, so that no second copy of the activations is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        result, mean, inverse_std = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
        ctx.save_for_backward(x, weight, mean, inverse_std)
        ctx.eps = eps
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        x_grad, _, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, mean, inverse_std, weight, None, [True, False, False]
        )
        weight_grads = F.layer_norm(x, weight.shape, eps=ctx.eps).mul_(grad)
        return x_grad, weight_grads.sum(0), grad.sum(0), None


class LayerNorm(nn.LayerNorm):
    """For [rows, features] input."""

    def forward(self, x: Tensor) -> Tensor:
        if not _sums_in_16_bits(x):
            return super().forward(x)
        result: Tensor = _LayerNormWithExactSums.apply(x, self.weight, self.bias, self.eps)
        return result


class Embedding(nn.Embedding):
    def __init__(self, size: int, width: int) -> None:
        super().__init__(size, width, padding_idx=PAD)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.embedding_dim**-0.5)
        nn.init.zeros_(self.weight[PAD])

    def forward(self, ids: Tensor) -> Tensor:
        if not _sums_in_16_bits(self.weight):
            return super().forward(ids)
        return F.embedding(ids, self.weight.float(), PAD).to(self.weight.dtype)


class Dropout(nn.Module):
    """Draws from the device's default generator, which activation checkpointing replays."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    @property
    def active_probability(self) -> float:
        return self.probability if self.training else 0.0

    def forward(self, x: Tensor) -> Tensor:
        if not self.active_probability:
            return x
        return x * self._scaled_mask(x) if _is_eager_cpu(x) else F.dropout(x, self.probability)

    def _scaled_mask(self, x: Tensor) -> Tensor:
        # torch draws a number for each element. Cutting each of SFC64's into four is far faster.
        generator = np.random.SFC64(int(torch.randint(2**63 - 1, ())))
        draws = generator.random_raw(-(-x.numel() // 4)).view(np.int16)
        levels = torch.from_numpy(draws)[: x.numel()].view(x.shape)
        threshold = max(1, int(self.probability * 2**16)) - 2**15
        # 1 from the threshold up, else 0. A comparison would go through bool, which is slow.
        keep = levels.clamp_(threshold - 1, threshold).sub_(threshold - 1)
        scale = x.new_tensor(1 / (1 - self.probability))
        if x.element_size() == keep.element_size():  # no conversion: just the scale's bits, or none
            return keep.mul_(scale.view(keep.dtype)).view(x.dtype)
        return keep.to(x.dtype).mul_(scale)
