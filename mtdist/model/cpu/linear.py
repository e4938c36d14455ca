"""This module multiplies fp32 matrices with oneDNN on the CPUs where that beats torch's MKL."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdist.model.cpu.library import is_eager_cpu
from mtdist.torch_internals import has_onednn_linear, onednn_linear

# oneDNN generates code for each new shape, which takes longer than a small product does.
_MIN_ONEDNN_PRODUCT = 2**23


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
