"""This module attends for decoder-only models, without computing or storing any prompt twice.

Most of a batch would be copies of the chat template and the instruction. So in training, all pairs
share the rows of the tokens with which they all begin. In a search, a sentence's hypotheses share
the keys and values of its prompt.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

PROMPT_ATTENTION = "mtdist-prompts"
"""The name under which transformers knows `_attend`. It makes no mask for an unknown name."""

KeysAndValues = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class PackedRows:
    """This layout has one row for each token, and lays the rows out as a grid only to attend."""

    cell_rows: Tensor
    """The row that each cell of [sentences, length] shows. Padding shows any row."""
    row_cells: Tensor
    """A cell of the flattened grid that shows each row."""
    recorded: list[KeysAndValues] | None = None
    """If this is a list, each layer adds its keys and values to it."""

    def attend(self, module: Any, *projections: Tensor, **options: Any) -> Tensor:
        queries, keys, values = map(self._to_grid, projections)
        if self.recorded is not None:
            self.recorded.append((keys.contiguous().float(), values.contiguous()))
        if queries.is_cpu:  # where SDPA is far slower in 16 bits
            queries, keys, values = queries.float(), keys.float(), values.float()
        # Padding comes last, so causality hides it without a mask.
        context, _ = sdpa_attention_forward(module, queries, keys, values, None, **options)
        rows = context.flatten(0, 1).index_select(0, self.row_cells)
        return rows[None].to(projections[0].dtype)

    def _to_grid(self, rows: Tensor) -> Tensor:
        """Turn [1, heads, rows, width] into [sentences, heads, length, width]."""
        cells = rows[0].transpose(0, 1).index_select(0, self.cell_rows.flatten())
        return torch.unflatten(cells, 0, self.cell_rows.shape).transpose(1, 2)


@dataclass
class SearchCache:
    """This layout has one row for each hypothesis, and keeps the keys and values of a search."""

    prompts: list[KeysAndValues]
    """Each layer's keys and values, as [sentences, heads, length, width]. All keys are in fp32,
    since some models have scores that 16 bits would spoil."""
    is_padding: Tensor
    """The mask of the prompts' padding, as [sentences, length]."""
    last_hidden: Tensor | None
    """The output for each prompt's last token, until the first step has used it."""
    written: dict[int, KeysAndValues] = field(default_factory=dict)
    """Each layer's keys and values, as [hypotheses, heads, length, width]."""

    def find_positions(self, hypotheses: int) -> Tensor:
        """Return the position of each hypothesis's next token, as [hypotheses, 1]."""
        lengths = (~self.is_padding).sum(1) + (self.written[0][0].size(2) if self.written else 0)
        return lengths[:, None].expand(-1, hypotheses // len(lengths)).reshape(-1, 1)

    def attend(self, module: Any, *projections: Tensor, scaling: float, dropout: float) -> Tensor:
        queries, new = projections[0].float(), (projections[1].float(), projections[2])
        old = self.written.get(module.layer_idx, [x[:, :, :0] for x in new])
        keys, values = (torch.cat(both, dim=2) for both in zip(old, new, strict=True))
        self.written[module.layer_idx] = keys, values
        prompt_keys, prompt_values = self.prompts[module.layer_idx]

        # The heads that share a key stand where a query's tokens would.
        queries = scaling * queries.reshape(*keys.shape[:2], -1, keys.size(3))
        to_prompt = self._group_by_sentence(queries) @ prompt_keys.mT
        to_prompt.masked_fill_(self.is_padding[:, None, None], -torch.inf)
        scores = [self._ungroup(to_prompt, len(keys)), queries @ keys.mT]
        weights = torch.cat(scores, dim=3).softmax(3).to(values.dtype)
        on_prompt, on_written = weights.tensor_split([prompt_keys.size(2)], dim=3)
        from_prompt = self._ungroup(self._group_by_sentence(on_prompt) @ prompt_values, len(keys))
        return (from_prompt + on_written @ values).flatten(1, 2)[:, None]

    def reorder(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Keep these hypotheses, and these sentences if some have finished."""
        for layer, (keys, values) in self.written.items():
            self.written[layer] = keys[hypotheses], values[hypotheses]
        if sentences is not None:
            self.is_padding = self.is_padding[sentences]
            for layer, (keys, values) in enumerate(self.prompts):
                self.prompts[layer] = keys[sentences], values[sentences]

    def _group_by_sentence(self, x: Tensor) -> Tensor:
        """Turn [hypotheses, heads, n, width] into [sentences, heads, beam x n, width]."""
        return torch.unflatten(x, 0, (len(self.is_padding), -1)).transpose(1, 2).flatten(2, 3)

    def _ungroup(self, x: Tensor, hypotheses: int) -> Tensor:
        return torch.unflatten(x, 2, (hypotheses // len(x), -1)).transpose(1, 2).flatten(0, 1)


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    *,
    layout: PackedRows | SearchCache,
    scaling: float,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    return layout.attend(module, queries, keys, values, scaling=scaling, dropout=dropout), None


transformers.AttentionInterface.register(PROMPT_ATTENTION, _attend)
