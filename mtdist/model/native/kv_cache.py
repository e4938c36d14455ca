"""This module caches the keys and values of the tokens that a search has written so far.

Beam search reorders its hypotheses at every step, and they share most of their tokens. So a token
is stored once, in a row of each layer's table, and a hypothesis is only a list of row numbers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_STEPS_BETWEEN_COMPACTIONS = 8


class LayerCache(NamedTuple):
    """This is one layer's view of the KV cache during a decoding step."""

    table: Tensor
    """All keys and all values, as [2, rows x heads, head width]."""
    slots: Tensor
    """The ascending table indices of each hypothesis's tokens, as [hypotheses, heads, length]."""
    newest: Tensor
    """The table's rows for this step's tokens, as [2, hypotheses, heads, head width]."""


class KVCache:
    """This cache holds the self-attention keys and values of all layers and all hypotheses."""

    def __init__(self, layers: int, heads: int, head_width: int, like: Tensor) -> None:
        # The CPU's kernel for scattered keys has no 16-bit form.
        dtype = torch.promote_types(like.dtype, torch.float32) if like.is_cpu else like.dtype
        self._tables = [like.new_empty(2, 0, heads, head_width, dtype=dtype)] * layers
        self._heads = torch.arange(heads, device=like.device)[:, None]
        self._rows = like.new_empty(1, 0, dtype=torch.long)
        self._next_row = self._capacity = 0

    @property
    def length(self) -> int:
        return self._rows.size(1)

    def advance(self, hypotheses: int) -> list[LayerCache]:
        """Give each hypothesis a row for one more token, and return each layer's view."""
        if self._next_row + hypotheses > self._capacity:
            self._compact_and_grow(_STEPS_BETWEEN_COMPACTIONS * hypotheses)
        start, self._next_row = self._next_row, self._next_row + hypotheses
        added = torch.arange(start, self._next_row, device=self._rows.device)
        self._rows = torch.cat([self._rows.expand(hypotheses, -1), added[:, None]], dim=1)
        slots = torch.add(self._heads, self._rows[:, None], alpha=len(self._heads))
        return [
            LayerCache(t.flatten(1, 2), slots, t[:, start : self._next_row]) for t in self._tables
        ]

    def reorder(self, hypotheses: Tensor) -> None:
        """Keep the hypotheses at these indices, which may repeat."""
        self._rows = self._rows.index_select(0, hypotheses)

    def _compact_and_grow(self, rows: int) -> None:
        """Move to new tables with `rows` free rows. A CPU leaves the unused tokens behind."""
        if self._rows.is_cpu:
            in_use, self._rows = self._rows.unique(return_inverse=True)
        else:  # the host would have to wait to learn how many are in use
            in_use = torch.arange(self._next_row, device=self._rows.device)
        self._next_row, self._capacity = len(in_use), len(in_use) + rows
        for layer, old in enumerate(self._tables):
            self._tables[layer] = new = old.new_empty(2, self._capacity, *old.shape[2:])
            for part in range(2):
                torch.index_select(old[part], 0, in_use, out=new[part, : len(in_use)])
