"""This module attends with the C++ kernels, which read the rows of the projections in place.

For short sentences, torch takes longer to pad and transpose the heads than to attend.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtdist.model.cpu.library import Columns, call_kernel, draw_seed


class Spans(NamedTuple):
    """These spans say where each sentence lies among packed rows."""

    bounds: Tensor
    """The first row and the length of each sentence, as [sentences, 2]."""
    end: int
    """The rows from this one on are padding."""


def attend_in_spans(
    projections: tuple[Tensor, ...],
    query_spans: Spans,
    key_spans: Spans,
    heads: int,
    dropout: float,
    *,
    causal: bool,
) -> Tensor:
    """Attend within each sentence, and return [query rows, width].

    The `projections` hold the queries, keys and values side by side: either in one matrix, or in
    one of the queries and one of the others.
    """
    assert len(query_spans.bounds) == len(key_spans.bounds)
    head_width = sum(x.size(1) for x in projections) // 3 // heads
    sizes = len(key_spans.bounds), heads, head_width
    settings = *sizes, causal, float(dropout), draw_seed() if dropout else 0
    function = _Attend.apply if torch.is_grad_enabled() else _attend  # which is quicker
    result: Tensor = function(query_spans, key_spans, settings, *projections)
    return result


def attend_scattered(queries: Tensor, kv: Tensor, rows: Tensor, heads: int) -> Tensor:
    """Attend from each of [hypotheses, width] to its `rows` of the keys and values."""
    context = queries.new_empty(queries.shape)
    matrices = *_split_columns(queries, kv), Columns(context)
    sizes = *rows.shape, heads, queries.size(1) // heads
    call_kernel("attend_scattered", queries.dtype, *matrices, rows, *sizes)
    return context


def _attend(queries: Spans, keys: Spans, settings: Any, *inputs: Tensor) -> Tensor:
    context = _allocate(inputs[0], sum(x.size(1) for x in inputs) // 3, queries.end)
    matrices = *_split_columns(*inputs), Columns(context)
    call_kernel("attend", context.dtype, *matrices, queries.bounds, keys.bounds, *settings)
    return context


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Spans, keys: Spans, settings: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.arguments, ctx.ends = (queries.bounds, keys.bounds, *settings), (queries.end, keys.end)
        return _attend(queries, keys, settings, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        # A single projection holds the queries too, and takes only their end.
        grads = [_allocate(x, x.size(1), end) for x, end in zip(inputs, ctx.ends, strict=False)]
        matrices = *_split_columns(*inputs), Columns(grad.contiguous()), *_split_columns(*grads)
        call_kernel("attend_backward", grad.dtype, *matrices, *ctx.arguments)
        return None, None, None, *grads


def _split_columns(*projections: Tensor) -> list[Columns]:
    """Return the queries, the keys and the values."""
    width = sum(x.size(1) for x in projections) // 3
    return [Columns(x, first) for x in projections for first in range(0, x.size(1), width)]


def _allocate(like: Tensor, width: int, end: int) -> Tensor:
    """Return a matrix with the rows of `like`, and zeros in the padding that no kernel writes."""
    result = like.new_empty(len(like), width)
    result[end:] = 0
    return result
