"""This module computes multi-head attention, over whole sentences or over a KV cache."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdist.model.cpu.attention import Spans, attend_in_spans, attend_scattered
from mtdist.model.cpu.dropout import Dropout
from mtdist.model.cpu.library import has_kernels
from mtdist.model.cpu.linear import Linear
from mtdist.model.native.kv_cache import LayerCache, SourceCache
from mtdist.model.native.packing import Packed


class _Attention(nn.Module):
    """This base class attends with the C++ kernels on a CPU, and else with torch's SDPA."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.dropout = Dropout(dropout)
        self.out_proj = Linear(width, width)
        nn.init.xavier_uniform_(self.out_proj.weight)
        nn.init.zeros_(self.out_proj.bias)

    def _attend_on_grid(
        self, *projections: Tensor, padding_bias: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """Return [sentences, length, width], from the queries, keys and values side by side."""
        dtype = projections[0].dtype
        # On a CPU, SDPA is far slower in 16 bits.
        grids = (x.float() if x.is_cpu and x.itemsize == 2 else x for x in projections)
        queries, keys, values = (part for grid in grids for part in self._split_heads(grid))
        context = F.scaled_dot_product_attention(
            queries,
            keys,
            values,
            attn_mask=None if padding_bias is None else padding_bias[:, None, None].to(keys.dtype),
            dropout_p=self.dropout.active_probability,
            is_causal=causal,
        )
        return context.transpose(1, 2).flatten(2).to(dtype)

    def _attend_in_spans(
        self, *projections: Tensor, queries: Spans, keys: Spans, causal: bool = False
    ) -> Tensor:
        dropout = self.dropout.active_probability
        return attend_in_spans(projections, queries, keys, self.heads, dropout, causal=causal)

    def _split_heads(self, grid: Tensor) -> list[Tensor]:
        """Split [batch, length, n x width] into n of [batch, heads, length, head width]."""
        heads = grid.unflatten(2, (-1, self.head_width))
        # Backward joins the parts in a copy, which a single part does not need.
        parts = [heads] if heads.size(2) == self.heads else heads.split(self.heads, dim=2)
        return [part.transpose(1, 2) for part in parts]


class SelfAttention(_Attention):
    """This block attends within each sentence, with fused query, key and value projections."""

    def __init__(self, width: int, heads: int, dropout: float, *, causal: bool) -> None:
        super().__init__(width, heads, dropout)
        self.causal = causal
        self.qkv_proj = _make_fused_projection(width, width, count=3, gain=2**-0.5)

    def forward(self, x: Tensor, packed: Packed) -> Tensor:
        qkv = self.qkv_proj(x)
        if has_kernels(x) and (spans := packed.spans):
            context = self._attend_in_spans(qkv, queries=spans, keys=spans, causal=self.causal)
        else:
            # Padding is on the right, so a causal mask hides it without a bias.
            grid, bias = packed.to_grid(qkv), packed.padding_bias
            context = packed.to_rows(
                self._attend_on_grid(grid, padding_bias=bias, causal=self.causal)
            )
        result: Tensor = self.out_proj(context)
        return result

    def step(self, x: Tensor, cache: LayerCache) -> Tensor:
        """Add one token of each hypothesis to the cache, and attend from that token."""
        queries, kv = self.qkv_proj(x).tensor_split([x.size(1)], dim=1)
        cache.newest.copy_(kv)
        if has_kernels(x) and not self.dropout.active_probability:
            context = attend_scattered(queries, cache.table, cache.rows, self.heads)
        else:
            context = self._attend_on_grid(queries[:, None], cache.table[cache.rows])[:, 0]
        result: Tensor = self.out_proj(context)
        return result


class CrossAttention(_Attention):
    """This block attends from the decoder to the encoder's output."""

    def __init__(self, width: int, source_width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        gain = 2**-0.5 if source_width == width else 1.0  # as in fairseq
        self.q_proj = _make_fused_projection(width, width, count=1, gain=gain)
        self.kv_proj = _make_fused_projection(source_width, width, count=2, gain=gain)

    def forward(self, x: Tensor, packed: Packed, encoder_output: Tensor, source: Packed) -> Tensor:
        queries, kv = self.q_proj(x), self.kv_proj(encoder_output)
        if has_kernels(x) and packed.spans and source.spans:
            context = self._attend_in_spans(queries, kv, queries=packed.spans, keys=source.spans)
        else:
            grids = packed.to_grid(queries), source.to_grid(kv)
            context = packed.to_rows(self._attend_on_grid(*grids, padding_bias=source.padding_bias))
        result: Tensor = self.out_proj(context)
        return result

    def step(self, x: Tensor, kv: Tensor, source: SourceCache) -> Tensor:
        """Attend from [hypotheses, width]. A sentence's hypotheses share its keys and values."""
        queries, beam = self.q_proj(x), len(x) // len(source.padding_bias)
        if source.spans:
            beams = _make_beam_spans(len(x), beam)
            context = self._attend_in_spans(queries, kv, queries=beams, keys=source.spans)
        else:
            grid = queries.unflatten(0, (-1, beam))
            context = self._attend_on_grid(grid, kv, padding_bias=source.padding_bias).flatten(0, 1)
        result: Tensor = self.out_proj(context)
        return result


@lru_cache(maxsize=1)  # all layers of a step ask for the same
def _make_beam_spans(hypotheses: int, beam: int) -> Spans:
    starts = torch.arange(0, hypotheses, beam)
    return Spans(torch.stack([starts, torch.full_like(starts, beam)], dim=1), hypotheses)


def _make_fused_projection(in_width: int, width: int, count: int, gain: float) -> Linear:
    """Return `count` projections as one linear layer, each initialised as if it stood alone."""
    projection = Linear(in_width, count * width)
    for part in projection.weight.detach().chunk(count):
        nn.init.xavier_uniform_(part, gain)
    return projection
