"""This module computes the output layer and label-smoothed cross-entropy in chunks of rows.

The logits of a whole batch would be the largest tensor in training. Here each chunk's logits are
turned into their share of the gradients at once, and then dropped.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtdist.model.cpu.linear import matmul
from mtdist.model.cross_entropy import CrossEntropy, Loss
from mtdist.model.rdrop import interleave_copies
from mtdist.torch_internals import foreach_mul_

# Matrix libraries prepare a kernel for each new shape, so numbers of rows are multiples of this.
ROW_MULTIPLE = 64
# A chunk has as many logits as stay in a CPU's cache, or as keep a GPU busy.
_CPU_CHUNK_LOGITS = 2**22
_GPU_CHUNK_LOGITS = 2**26
_SCORING_CHUNK_ROWS = 256
# Each chunk adds to the whole matrix's gradient. With a large vocabulary, that outweighs the cache.
_LARGE_VOCABULARY, _LARGE_CPU_CHUNK_LOGITS = 2**14, 2**25


class RowCorrections(NamedTuple):
    """These `rows` are added to those of the output matrix at `ids`, and get their own gradient."""

    ids: Tensor
    rows: Tensor


def compute_output_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    smoothing: float,
    gradient_scale: float = 1.0,
    rdrop_alpha: float = 0.0,
    *,
    bias: Tensor | None = None,
    corrections: RowCorrections | None = None,
    in_int8: bool = False,
) -> Loss:
    """Return the loss of the logits `hidden @ weight.T + bias`. The bias gets no gradient.

    `hidden` is [rows, width], `weight` is [vocabulary, width], and `target` is [tokens]. Rows
    beyond the tokens are padding, up to the next multiple of `ROW_MULTIPLE` at most.

    The gradients, but not the loss, are multiplied by `gradient_scale`. fp16 needs the scaling
    here, before the smallest gradients are rounded to zero. A frozen `weight` gets no gradient.

    With `rdrop_alpha`, the second half of the tokens repeats the first, and the two copies of a
    token count as one.
    """
    if rdrop_alpha:
        hidden, target = (interleave_copies(rows, len(target)) for rows in (hidden, target))
    needs_grads = (torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight))
    columns, offsets = (
        (corrections.ids, hidden @ corrections.rows.T) if corrections else (None,) * 2
    )
    settings = CrossEntropy(smoothing, gradient_scale, rdrop_alpha), in_int8, *needs_grads
    smoothed, nll = _OutputLoss.apply(hidden, weight, offsets, columns, bias, target, *settings)
    return Loss(smoothed / 2, nll / 2) if rdrop_alpha else Loss(smoothed, nll)


def score_labels(predict: Callable[[Tensor], Tensor], hidden: Tensor, target: Tensor) -> Tensor:
    """Return each label's log probability. `predict` gives those of all tokens for some rows."""
    chunks = (x.split(_SCORING_CHUNK_ROWS) for x in (hidden[: len(target)], target[:, None]))
    scores = [predict(rows).gather(1, labels) for rows, labels in zip(*chunks, strict=True)]
    return torch.cat(scores)[:, 0]


class _OutputLoss(torch.autograd.Function):
    """This function computes the gradients during forward, and only scales them in backward.

    `offsets` is [rows, columns], and is added to those `columns` of the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        columns: Tensor | None,
        bias: Tensor | None,
        target: Tensor,
        criterion: CrossEntropy,
        in_int8: bool,
        needs_hidden_grad: bool,
        needs_weight_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        chunk_rows = _count_chunk_rows(weight, needs_weight_grad)
        multiply_gradient = partial(matmul, in_int8=in_int8, is_gradient=True)
        losses, hidden_grads, offset_grads = [], [], []
        weight_grad: Tensor | None = None
        for start in range(0, len(hidden), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            logits, labels = matmul(hidden[chunk], weight.T, in_int8=in_int8), target[chunk]
            if bias is not None:
                logits += bias
            if offsets is not None:
                logits[:, columns] += offsets[chunk]
            losses.append(criterion.differentiate(logits[: len(labels)], labels))
            grad = logits  # which `differentiate` has overwritten
            grad[len(labels) :].zero_()
            if needs_hidden_grad:
                hidden_grads.append(multiply_gradient(grad, weight))
            if offsets is not None:
                offset_grads.append(grad[:, columns])
            if needs_weight_grad:
                weight_grad = _accumulate(weight_grad, multiply_gradient(grad.T, hidden[chunk]))
            del logits, grad  # so that the next chunk gets this memory, which is still in the cache
        weight_grad = None if weight_grad is None else weight_grad.to(weight.dtype)
        ctx.save_for_backward(_join(hidden_grads), weight_grad, _join(offset_grads))
        smoothed, nll = (reduce(torch.add, parts) for parts in zip(*losses, strict=True))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(nll)
        return smoothed, nll

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.saved_tensors
        foreach_mul_([saved for saved in grads if saved is not None], grad)
        return *grads, *[None] * 7


def _count_chunk_rows(weight: Tensor, needs_weight_grad: bool) -> int:
    chunk_logits = _CPU_CHUNK_LOGITS if weight.is_cpu else _GPU_CHUNK_LOGITS
    if needs_weight_grad and len(weight) > _LARGE_VOCABULARY:
        chunk_logits = max(chunk_logits, _LARGE_CPU_CHUNK_LOGITS)
    return max(1, chunk_logits // len(weight) // ROW_MULTIPLE) * ROW_MULTIPLE


def _join(chunks: list[Tensor]) -> Tensor | None:
    return torch.cat(chunks) if len(chunks) > 1 else next(iter(chunks), None)


def _accumulate(total: Tensor | None, part: Tensor) -> Tensor:
    """Add up the parts in fp32. A single part is not converted."""
    return part if total is None else total.float().add_(part)
