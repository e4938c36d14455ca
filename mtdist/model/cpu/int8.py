"""This module multiplies bf16 matrices in int8, for `--precision int8` on a CPU."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from mtdist.model.cpu.library import call_kernel, draw_seed, has_kernel

_PANEL_ROWS = 16
# A strip of a transposed matrix is wider, so that it is read in longer runs.
_STRIP_PANELS, _TRANSPOSED_STRIP_PANELS = 3, 12


class _Factor(ctypes.Structure):
    """This argument passes [lines, depth] in either orientation."""

    _fields_ = (("data", ctypes.c_void_p), ("shape_and_strides", ctypes.c_int64 * 4))

    def __init__(self, matrix: Tensor) -> None:
        assert matrix.dtype == torch.bfloat16
        self._matrix = matrix if 1 in matrix.stride() else matrix.contiguous()
        super().__init__(self._matrix.data_ptr(), (*matrix.shape, *self._matrix.stride()))


def has_int8_kernel() -> bool:
    return has_kernel("multiply_int8", torch.bfloat16)


def multiply(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    is_gradient: bool = False,
    row_sums: Tensor | None = None,
) -> Tensor:
    """Return `a @ b + bias` outside autograd, and write the fp32 sums of a's rows to `row_sums`.

    If `a` is a gradient, it is rounded at random and without bias. Most of the logits' gradient is
    far smaller than one step of int8, and rounding to the nearest would drop it.
    """
    assert a.size(1) == b.size(0) > 0
    result = a.new_empty(len(a), b.size(1))
    most = _STRIP_PANELS if a.stride(1) == 1 else _TRANSPOSED_STRIP_PANELS
    strip_rows = _PANEL_ROWS * min(most, max(1, len(a) // _PANEL_ROWS // torch.get_num_threads()))
    factors, seed = (_Factor(a), _Factor(b.T)), draw_seed() if is_gradient else 0
    call_kernel("multiply_int8", a.dtype, *factors, bias, result, row_sums, seed, strip_rows)
    return result


class Int8Linear(torch.autograd.Function):
    """This function computes all three products of a linear layer in int8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return multiply(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_grad = multiply(grad, weight, is_gradient=True) if ctx.needs_input_grad[0] else None
        if not any(ctx.needs_input_grad[1:]):
            return x_grad, None, None
        bias_grad = torch.empty(len(weight))
        weight_grad = multiply(grad.T, x, is_gradient=True, row_sums=bias_grad)
        return x_grad, weight_grad, bias_grad.to(weight.dtype) if ctx.needs_input_grad[2] else None
