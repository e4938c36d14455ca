"""This module applies dropout, and adds a residual in the same pass. A CPU stores no mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdist.model.cpu.library import call_kernel, draw_seed, has_kernels


class Dropout(nn.Module):
    """This module applies `apply_dropout` in training."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    @property
    def active_probability(self) -> float:
        return self.probability if self.training else 0.0

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return apply_dropout(x, self.active_probability, residual)


def apply_dropout(x: Tensor, probability: float, residual: Tensor | None = None) -> Tensor:
    """Return `dropout(x) + residual`. Adding a residual may overwrite `x`."""
    if 0 < probability < 1 and has_kernels(x):
        result: Tensor = _Dropout.apply(x, residual, probability, draw_seed())
        return result
    x = F.dropout(x, probability) if probability else x
    return x if residual is None else x.add_(residual)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, probability: float, seed: int
    ) -> Tensor:
        ctx.mask = probability, seed
        return _apply_mask(x, residual, probability, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        residual_grad = grad if ctx.needs_input_grad[1] else None
        return _apply_mask(grad, None, *ctx.mask), residual_grad, None, None


def _apply_mask(x: Tensor, residual: Tensor | None, probability: float, seed: int) -> Tensor:
    assert residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype)
    result = x.new_empty(x.shape)
    call_kernel("dropout", x.dtype, x.contiguous(), residual, result, x.numel(), probability, seed)
    return result
