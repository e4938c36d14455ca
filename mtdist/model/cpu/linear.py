"""This module multiplies by weight matrices, in whichever way is fastest on this CPU.

Decoding in fp32 has a C++ kernel of its own. Training takes oneDNN where that beats torch's MKL,
or int8 if the user asks for it.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdist.model.cpu import int8
from mtdist.model.cpu.library import call_kernel, has_kernel, is_eager_cpu
from mtdist.torch_internals import has_onednn_linear, onednn_linear

# oneDNN generates code for each new shape, which takes longer than a small product does.
_MIN_ONEDNN_PRODUCT = 2**23


class Ending(IntEnum):
    """The C++ kernel stores its result, adds it to what is there, or applies an activation."""

    STORE, ADD, RELU, GELU = range(4)


def has_decoding_kernels(x: Tensor) -> bool:
    """Tell whether the kernels for inference, which need fp32 and AVX-512, can compute on `x`."""
    return is_eager_cpu(x) and torch.is_inference_mode_enabled() and has_kernel("linear", x.dtype)


def _apply_kernel(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    assert (x.shape[1:], x.dtype) == (weight.shape[1:], weight.dtype)
    result = x.new_empty(len(x), len(weight))
    tensors = x.contiguous(), weight, bias, result
    call_kernel("linear", x.dtype, *tensors, *x.shape, len(weight), Ending.STORE)
    return result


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


def _should_use_onednn(x: Tensor, outputs: int) -> bool:
    """Tell whether oneDNN is faster at multiplying `x` by a matrix of `outputs` columns."""
    if not (is_eager_cpu(x) and x.dtype == torch.float32 and torch.backends.mkldnn.enabled):
        return False
    return x.numel() * outputs >= _MIN_ONEDNN_PRODUCT and _onednn_beats_mkl()


def matmul(a: Tensor, b: Tensor, *, in_int8: bool = False, is_gradient: bool = False) -> Tensor:
    """Return `a @ b` for two matrices, outside autograd. int8 must know if `a` is a gradient."""
    if in_int8:
        return int8.multiply(a, b, is_gradient=is_gradient)
    if has_decoding_kernels(a) and b.T.is_contiguous():
        return _apply_kernel(a, b.T)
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
    """This linear layer takes [rows, features]."""

    in_int8 = False

    def forward(self, x: Tensor) -> Tensor:
        project: Callable[..., Tensor] = F.linear
        if self.in_int8:
            project = int8.Int8Linear.apply
        elif has_decoding_kernels(x):
            project = _apply_kernel
        elif _should_use_onednn(x, self.out_features):
            project = _OneDnnLinear.apply
        return project(x, self.weight, self.bias)


def use_int8(model: nn.Module) -> None:
    """Make each `Linear` of a model multiply in int8. The model must compute in bf16 on a CPU."""
    for module in model.modules():
        if isinstance(module, Linear):
            module.in_int8 = True
