"""This module sums the gradient of a 16-bit embedding in fp32.

On a CPU, torch sums it in 16 bits, and over a batch of bf16 rows that loses up to a third of it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdist.model.cpu.library import is_eager_cpu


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
    gets_gradient = table.requires_grad and torch.is_grad_enabled()
    if not (gets_gradient and is_eager_cpu(table) and table.itemsize == 2):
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
