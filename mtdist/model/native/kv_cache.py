"""This module caches the keys and values that a search attends to.

Beam search reorders its hypotheses at every step, and they share most of their tokens. So a token
is stored once, in a row of each layer's table, and a hypothesis is only a list of row numbers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mtdist.model.cpu.library import has_kernels
from mtdist.model.native.packing import Packed

_STEPS_BETWEEN_COMPACTIONS = 8


class LayerCache(NamedTuple):
    """This is one layer's view of the KV cache during a decoding step."""

    table: Tensor
    """The keys and the values side by side, as [rows, 2 x width]."""
    rows: Tensor
    """The table's rows for each hypothesis's tokens, as [hypotheses, length]."""
    newest: Tensor
    """The part of the table for this step's tokens, with a row for each hypothesis."""


class KVCache:
    """This cache holds the self-attention keys and values of all layers and all hypotheses."""

    def __init__(self, layers: int, width: int, like: Tensor) -> None:
        self._tables = [like.new_empty(0, 2 * width)] * layers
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
        return [LayerCache(t, self._rows, t[start : self._next_row]) for t in self._tables]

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
            self._tables[layer] = new = old.new_empty(self._capacity, old.size(1))
            torch.index_select(old, 0, in_use, out=new[: len(in_use)])


class SourceCache:
    """This cache holds each layer's keys and values of the sources that are still being decoded."""

    def __init__(self, kv: list[Tensor], source: Packed) -> None:
        self.spans = source.spans if has_kernels(kv[0]) else None
        self.kv = kv if self.spans else [source.to_grid(rows) for rows in kv]
        """With `spans` these are rows, and without them grids."""
        assert source.padding_bias is not None
        self.padding_bias = source.padding_bias

    def keep(self, sentences: Tensor) -> None:
        """Keep the sentences at these indices."""
        self.padding_bias = self.padding_bias.index_select(0, sentences)
        if self.spans:
            self.spans = self.spans._replace(bounds=self.spans.bounds.index_select(0, sentences))
        else:
            for layer, grid in enumerate(self.kv):
                self.kv[layer] = grid.index_select(0, sentences)
