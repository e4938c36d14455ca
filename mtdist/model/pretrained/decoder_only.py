"""This module presents a decoder-only network, such as Llama, as a `TranslationModel`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mtdist.config.sections.optimization import ModelPart
from mtdist.errors import ConfigError
from mtdist.model.device import move_arrays
from mtdist.model.pretrained.model import PretrainedModel, pad_rows, pad_sentences
from mtdist.model.pretrained.prompt_attention import (
    PROMPT_ATTENTION,
    KeysAndValues,
    PackedRows,
    SearchCache,
)
from mtdist.model.protocol import IdLists
from mtdist.text.pretrained.families.llama import Llama
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer


class PackedBatch(NamedTuple):
    """This batch holds each prompt with its target after it, as one row for each token."""

    tokens: Tensor
    positions: Tensor
    layout: PackedRows
    target_rows: Tensor
    """The row that predicts each target token, padded to `ROW_MULTIPLE`."""
    target: Tensor
    """The target tokens alone, as [tokens]."""


class DecoderOnlyModel(PretrainedModel):
    """This model goes on from a source, which is a whole prompt. Only the target has a loss."""

    attention = PROMPT_ATTENTION

    def make_batch(
        self, sources: IdLists, targets: IdLists, device: torch.device, word_dropout: float = 0.0
    ) -> PackedBatch:
        # A source ends with the end-of-sentence id, which is no part of its prompt.
        prompts = [list(ids[:-1]) for ids in sources] * (len(targets) // len(sources))
        inputs = [[*prompt, *targets[n][:-1]] for n, prompt in enumerate(prompts)]
        grid, is_token = pad_sentences(inputs, self.special_ids.pad)
        is_shared = np.logical_and.accumulate(((grid == grid[0]) & is_token).all(0))
        has_row = is_token & ~is_shared
        has_row[0] = is_token[0]
        row_cells, cell_rows = np.flatnonzero(has_row), np.cumsum(has_row).reshape(grid.shape) - 1
        cell_rows[:, is_shared] = cell_rows[0, is_shared]

        last_of_prompt = np.array([len(prompt) - 1 for prompt in prompts])
        predicts = is_token & (np.arange(grid.shape[1]) >= last_of_prompt[:, None])
        tokens, positions, *layout, target_rows, target = move_arrays(
            device,
            *(grid[has_row], row_cells % grid.shape[1], cell_rows, row_cells),
            *(pad_rows(cell_rows[predicts]), np.concatenate(targets)),
        )
        self._drop_words(tokens, word_dropout)
        return PackedBatch(tokens, positions, PackedRows(layout[0], layout[1]), target_rows, target)

    def list_dynamic_dimensions(self, *layer_inputs: object) -> list[tuple[Tensor, int]]:
        dimensions = []
        for x in layer_inputs:
            if isinstance(x, PackedRows):
                dimensions += [(x.cell_rows, 0), (x.cell_rows, 1), (x.row_cells, 0)]
            elif isinstance(x, tuple):  # the rotary embeddings
                dimensions += [(part, 1) for part in x]
            elif isinstance(x, Tensor):
                dimensions.append((x, 1))
        return dimensions

    def parts(self) -> Mapping[ModelPart, list[nn.Module]]:
        return {"embeddings": [self.network.get_input_embeddings(), self._head]}

    def start_decoding(self, sources: IdLists) -> SearchCache:
        batch = self.make_batch(sources, [[self.special_ids.eos]] * len(sources), self.device)
        prompts = list[KeysAndValues]()
        hidden = self._compute_hidden(
            batch._replace(layout=replace(batch.layout, recorded=prompts))
        )
        is_prompt = pad_sentences(sources, 0)[1][:, 1:]  # one shorter than its source
        (is_padding,) = move_arrays(self.device, ~is_prompt)
        return SearchCache(prompts, is_padding, hidden[: len(sources)])

    def decode_step(self, tokens: Tensor, cache: SearchCache) -> Tensor:
        hidden, cache.last_hidden = cache.last_hidden, None
        if hidden is None:
            hidden = self._run(tokens[:, None], cache.find_positions(len(tokens)), cache)[:, 0]
        # Whichever way the model would end its line, the search sees the end of the sentence.
        stops, is_final = move_arrays(tokens.device, self._stop_ids, self._is_final)
        scores, has_ended = self._predict(hidden), is_final[tokens]
        ends = scores.index_select(1, stops).amax(1).masked_fill_(has_ended, 0)
        scores.index_fill_(1, stops, -torch.inf).masked_fill_(has_ended[:, None], -torch.inf)
        scores[:, self.special_ids.eos] = ends
        return scores

    def reorder_cache(
        self, cache: SearchCache, hypotheses: Tensor, sentences: Tensor | None
    ) -> None:
        cache.reorder(hypotheses, sentences)

    def _set_up(self, tokenizer: PretrainedTokenizer) -> None:
        self.decoder_start_id = self.special_ids.bos  # which it never reads
        family, ids = tokenizer.family, np.arange(tokenizer.target_size)
        assert isinstance(family, Llama)
        self._stop_ids = np.intersect1d(ids, family.list_stop_ids())
        self._is_final = np.isin(ids, family.list_final_ids())
        self._overflows_fp16 = family.overflows_fp16(self._spec.config)
        # As buffers, the rotary frequencies would be rounded to 16 bits with the weights.
        rotary = self.network.base_model.rotary_emb
        self._frequency_names = [name for name, _ in rotary.named_buffers()]
        for name in self._frequency_names:
            frequencies = getattr(rotary, name).clone()
            delattr(rotary, name)
            setattr(rotary, name, frequencies)

    def _compute_hidden(self, batch: PackedBatch) -> Tensor:
        hidden = self._run(batch.tokens[None], batch.positions[None], batch.layout)
        return hidden[0].index_select(0, batch.target_rows)

    def _run(self, tokens: Tensor, positions: Tensor, layout: PackedRows | SearchCache) -> Tensor:
        if self._overflows_fp16 and self._head.weight.dtype == torch.float16:
            raise ConfigError(f"{self._spec.name} overflows fp16. Pass --precision fp32 or bf16.")
        body = self.network.base_model
        for name in self._frequency_names:
            setattr(body.rotary_emb, name, getattr(body.rotary_emb, name).to(tokens.device))
        output = body(input_ids=tokens, position_ids=positions, use_cache=False, layout=layout)
        hidden: Tensor = output.last_hidden_state
        return hidden
