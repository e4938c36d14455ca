"""This module computes the output layer and label-smoothed cross-entropy in chunks of rows.

The logits of a whole batch would be the largest tensor in training. Here each chunk's logits are
turned into their share of the gradients at once, and then dropped.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtdist.model.cpu_kernels import matmul
from mtdist.model.rdrop import add_divergence_gradient, interleave_copies

# Matrix libraries prepare a kernel for each new shape, so numbers of rows are multiples of this.
ROW_MULTIPLE = 64
# A chunk has as many logits as stay in a CPU's cache, or as keep a GPU busy.
_CPU_CHUNK_LOGITS = 2**22
_GPU_CHUNK_LOGITS = 2**26
_SUMMED_ROWS = 2**13
# Each chunk adds to the whole matrix's gradient. With a large vocabulary, that outweighs the cache.
_LARGE_VOCABULARY, _LARGE_CPU_CHUNK_LOGITS = 2**14, 2**25


class Loss(NamedTuple):
    """The label-smoothed loss and the negative log-likelihood are sums over tokens, in nats."""

    smoothed: Tensor
    nll: Tensor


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
    settings = smoothing, gradient_scale, rdrop_alpha, *needs_grads
    smoothed, nll = _OutputLoss.apply(hidden, weight, offsets, columns, bias, target, *settings)
    return Loss(smoothed / 2, nll / 2) if rdrop_alpha else Loss(smoothed, nll)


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
        smoothing: float,
        gradient_scale: float,
        rdrop_alpha: float,
        needs_hidden_grad: bool,
        needs_weight_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        vocabulary = len(weight)
        # The smoothed distribution is `uniform_mass` everywhere, plus `target_mass` at the label.
        uniform_mass = smoothing / (vocabulary - 1)
        target_mass = 1 - smoothing - uniform_mass
        # fp16 cannot hold small probabilities; bf16 has the range of fp32.
        softmax_dtype = torch.float32 if hidden.dtype == torch.float16 else hidden.dtype
        chunk_logits = _CPU_CHUNK_LOGITS if hidden.is_cpu else _GPU_CHUNK_LOGITS
        if needs_weight_grad and vocabulary > _LARGE_VOCABULARY:
            chunk_logits = max(chunk_logits, _LARGE_CPU_CHUNK_LOGITS)
        chunk_rows = max(1, chunk_logits // vocabulary // ROW_MULTIPLE) * ROW_MULTIPLE
        hidden_sum = hidden[: len(target)].sum(0, dtype=torch.float32)
        # A CPU would copy the whole matrix to fp32 for one sum.
        partial_sums = [part.sum(0, dtype=torch.float32) for part in weight.split(_SUMMED_ROWS)]
        weight_sum = torch.stack(partial_sums).sum(0)
        row_starts = torch.arange(0, chunk_rows * vocabulary, vocabulary, device=hidden.device)

        target_logits, target_probabilities, divergences, hidden_grads = [], [], [], []
        offset_chunks, offset_grads = iter(() if offsets is None else offsets.split(chunk_rows)), []
        # The chunks leave `uniform_mass` out. Its part in both gradients follows from the sums.
        weight_grad: Tensor | None = None
        for rows, labels in zip(hidden.split(chunk_rows), target.split(chunk_rows), strict=True):
            label_indices = row_starts[: len(labels)] + labels
            logits = matmul(rows, weight.T)
            if bias is not None:
                logits += bias
            if columns is not None:
                logits[:, columns] += next(offset_chunks)
            probabilities = logits.softmax(-1, dtype=softmax_dtype)
            target_logits.append(logits.take(label_indices))
            target_probabilities.append(probabilities.take(label_indices))
            at_target = target_probabilities[-1]
            if rdrop_alpha:
                copies = logits[: len(labels)], probabilities[: len(labels)]
                divergences.append(add_divergence_gradient(*copies, rdrop_alpha))
                at_target = probabilities.take(label_indices)
            if needs_hidden_grad or needs_weight_grad:
                # On a CPU, `scatter_` would copy all of a bf16 chunk to fp32 and back.
                probabilities.view(-1).index_copy_(0, label_indices, at_target - target_mass)
                probabilities[len(labels) :] = 0
                if gradient_scale != 1:
                    probabilities *= gradient_scale
                grad = probabilities.to(hidden.dtype)
            if needs_hidden_grad:
                hidden_grads.append(matmul(grad, weight))
                offset_grads += [] if columns is None else [grad[:, columns]]
            if needs_weight_grad:
                part = matmul(grad.T, rows)
                weight_grad = part if weight_grad is None else weight_grad.float().add_(part)
        if weight_grad is not None:
            weight_grad -= (hidden_sum * (uniform_mass * gradient_scale)).to(weight_grad.dtype)
        if needs_hidden_grad:
            hidden_grad = torch.cat(hidden_grads)
            uniform_grad = weight_sum * (uniform_mass * gradient_scale)
            hidden_grad[: len(target)] -= uniform_grad.to(hidden.dtype)
        if offset_grads:
            offset_grad = torch.cat(offset_grads)
            offset_grad[: len(target)] -= uniform_mass * gradient_scale
        ctx.save_for_backward(
            hidden_grad if needs_hidden_grad else None,
            None if weight_grad is None else weight_grad.to(weight.dtype),
            offset_grad if offset_grads else None,
        )

        # The floor caps a token's reported loss at 87 nats, and leaves the gradients alone.
        floor = torch.finfo(torch.float32).tiny
        nll = -torch.cat(target_probabilities).float().clamp(min=floor).log().sum()
        # The sum of -log p over the vocabulary follows from the normalisers and the sum of all
        # logits, and that sum is linear in the inputs: no further pass over the logits is needed.
        normalisers = nll + torch.cat(target_logits).sum(dtype=torch.float32)
        logit_sum = hidden_sum @ weight_sum
        if bias is not None:
            logit_sum += len(target) * bias.sum(dtype=torch.float32)
        if offsets is not None:
            logit_sum += offsets[: len(target)].sum(dtype=torch.float32)
        smoothed = target_mass * nll + uniform_mass * (vocabulary * normalisers - logit_sum)
        ctx.mark_non_differentiable(nll)
        return sum(divergences, smoothed), nll

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = (None if saved is None else saved.mul_(grad) for saved in ctx.saved_tensors)
        return *grads, *[None] * 8
