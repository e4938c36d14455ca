"""This module swaps the steps of a transformers network that are slow or inexact for mtdist's."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mtdist.model.cpu.dropout import apply_dropout
from mtdist.model.cpu.embedding import look_up_rows
from mtdist.model.cpu.library import has_kernels, is_eager_cpu
from mtdist.model.cpu.norms import apply_layer_norm, normalize

ATTENTION = "mtdist"
"""The name under which transformers knows `_attend`."""

_MAX_SHORT_LENGTH = 256  # beyond this, the matrix of scores would outgrow a CPU's cache


def replace_kernels(network: Any) -> None:
    """Give the network's modules other `forward` methods, which compute the same functions."""
    for name, module in network.named_modules():
        may_overflow = name.rpartition(".")[2] in (network._keep_in_fp32_modules or ())
        if kernel := _project_without_overflow if may_overflow else _choose_kernel(module):
            # Unlike a partial, a method lets all layers share one compilation.
            module.forward = MethodType(kernel, module)


def get_embedding_scale(module: nn.Module) -> float:
    """Return the factor on an embedding's rows. Gemma also keeps it as a tensor."""
    scale: float = getattr(module, "scalar_embed_scale", 0) or getattr(module, "embed_scale", 1)
    return scale


def _choose_kernel(module: nn.Module) -> Callable[[Any, Tensor], Tensor] | None:
    if type(module) is nn.Dropout:
        return _drop
    if type(module) is nn.LayerNorm and module.bias is not None:
        return apply_layer_norm
    if type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding"):
        return _embed
    return _normalize_rms if hasattr(module, "variance_epsilon") else None


def _drop(module: nn.Dropout, x: Tensor) -> Tensor:
    return apply_dropout(x, module.p * module.training)


def _normalize_rms(module: Any, x: Tensor) -> Tensor:
    if has_kernels(x) and x.dtype == module.weight.dtype:
        return normalize(x, module.weight, None, module.variance_epsilon)
    result: Tensor = type(module).forward(module, x)
    return result


def _embed(module: nn.Embedding, ids: Tensor) -> Tensor:
    rows = look_up_rows(module.weight, ids, module.padding_idx)
    return rows if (scale := get_embedding_scale(module)) == 1 else rows * scale


def _project_without_overflow(module: nn.Linear, x: Tensor) -> Tensor:
    """Project in fp32 if `x` is fp16, which the output of T5's feed-forward would overflow."""
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    return F.linear(x.to(dtype), module.weight.to(dtype))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float = 1.0,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend as torch's fused kernel does, which on a CPU has no dropout and no trainable bias."""
    extras = {"position_bias": position_bias, **options}
    if len(key) < len(query):  # in a search, a sentence's hypotheses share its source
        by_sentence = query[:, :, 0].unflatten(0, (len(key), -1)).transpose(1, 2)
        context, _ = _attend(module, by_sentence, key, value, mask, dropout, scaling, **extras)
        return context.flatten(0, 1)[:, None], None
    is_fused_better = key.size(2) > _MAX_SHORT_LENGTH and not dropout and position_bias is None
    if is_fused_better or not (is_eager_cpu(query) and module.training):
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, **extras)
    scores = query @ key.mT
    if scaling != 1:
        scores *= scaling
    if position_bias is not None:
        scores += position_bias
    if mask is None and module.is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril_()
    if mask is not None:
        scores += torch.where(mask, 0.0, torch.finfo(scores.dtype).min).to(scores.dtype)
    weights = apply_dropout(scores.softmax(-1), dropout)
    return (weights @ value).transpose(1, 2), None


transformers.AttentionInterface.register(ATTENTION, _attend)
transformers.AttentionMaskInterface.register(ATTENTION, sdpa_mask)
