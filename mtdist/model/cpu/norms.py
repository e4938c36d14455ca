"""This module computes layer norm and RMS norm, and sums their 16-bit gradients in fp32.

On a CPU, torch's layer norm sums them in 16 bits, which loses up to a third of a bf16 sum.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdist.model.cpu.library import call_kernel, has_kernels, is_eager_cpu

_ROWS_IN_A_BLOCK = 128


class LayerNorm(nn.LayerNorm):
    """This layer norm is computed by `apply_layer_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        return apply_layer_norm(self, x)


def apply_layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    """Apply a layer norm over the last dimension. The norm must have a weight and a bias."""
    if has_kernels(x):
        return normalize(x, norm.weight, norm.bias, norm.eps)
    if is_eager_cpu(x) and x.itemsize == 2:
        weight, bias = norm.weight.float(), norm.bias.float()
        return F.layer_norm(x.float(), weight.shape, weight, bias, norm.eps).to(x.dtype)
    return nn.LayerNorm.forward(norm, x)


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Apply layer norm with the C++ kernel, or RMS norm if there is no bias."""
    assert all(v is None or (v.shape, v.dtype) == (x.shape[-1:], x.dtype) for v in (weight, bias))
    function = _Normalize.apply if torch.is_grad_enabled() else _normalize  # which is quicker
    result: Tensor = function(x.contiguous(), weight, bias, float(eps))
    return result


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    result, width = torch.empty_like(x), x.size(-1)
    call_kernel("normalize", x.dtype, x, weight, bias, result, x.numel() // width, width, eps)
    return result


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.has_bias, ctx.eps = bias is not None, eps
        return _normalize(x, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_grad, rows = torch.empty_like(x), x.numel() // len(weight)
        sums = x.new_zeros(1 + rows // _ROWS_IN_A_BLOCK, 2, len(weight), dtype=torch.float32)
        tensors, sizes = (
            (x, weight, grad.contiguous(), x_grad, sums),
            (len(sums), rows, len(weight)),
        )
        call_kernel("normalize_backward", x.dtype, *tensors, *sizes, ctx.has_bias, ctx.eps)
        weight_grad, bias_grad = sums.sum(0).to(x.dtype)
        return x_grad, weight_grad, bias_grad if ctx.has_bias else None, None
