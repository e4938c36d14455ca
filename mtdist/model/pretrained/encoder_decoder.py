"""This module presents a transformers encoder-decoder as a `TranslationModel`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from mtdist.config.sections.optimization import ModelPart
from mtdist.model.device import move_arrays
from mtdist.model.pretrained.model import PretrainedModel, pad_rows, pad_sentences
from mtdist.model.protocol import IdLists, Sources
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer


class PaddedBatch(NamedTuple):
    """This batch holds sentences that are padded at their ends, as [sentences, length]."""

    source: Tensor
    source_mask: Tensor | None
    """A mask of [sentences, 1, 1, length]. transformers would wait to look into a flat one."""
    decoder_input: Tensor
    target_places: Tensor
    """The indices of the target tokens in the flattened batch, padded to `ROW_MULTIPLE`."""
    target: Tensor
    """The target tokens alone, as [tokens]."""


@dataclass
class DecoderCache:
    """This cache holds the source once for each sentence, and the rest for each hypothesis."""

    encoded: Tensor
    source_mask: Tensor | None
    keys_and_values: Any


class EncoderDecoderModel(PretrainedModel):
    """This model encodes the ids of a source, and decodes the target while it attends to them."""

    def make_batch(
        self, sources: Sources, targets: IdLists, device: torch.device, word_dropout: float = 0.0
    ) -> PaddedBatch:
        inputs = [[self.decoder_start_id, *ids[:-1]] for ids in targets]
        decoder_input, is_target = pad_sentences(inputs, self.special_ids.pad)
        arrays = decoder_input, pad_rows(np.flatnonzero(is_target)), np.concatenate(targets)
        source = self._load_sources(sources, device, word_dropout)
        batch = PaddedBatch(*source, *move_arrays(device, *arrays))
        self._drop_words(batch.decoder_input, word_dropout)
        return batch

    def list_dynamic_dimensions(self, *layer_inputs: object) -> list[tuple[Tensor, int]]:
        # States are [sentences, length, width], and masks [sentences, heads, length, length].
        return [
            (x, dimension)
            for x in layer_inputs
            if isinstance(x, Tensor) and x.dim() > 2
            for dimension in ((0, 1) if x.dim() == 3 else (0, 2, 3))
            if x.size(dimension) > 1
        ]

    def parts(self) -> Mapping[ModelPart, list[nn.Module]]:
        stacks = self._encoder, self._decoder
        embeddings = [m for s in stacks for m in s.children() if isinstance(m, nn.Embedding)]
        return {
            "embeddings": [*embeddings, self._head],
            "encoder": [self._encoder],
            "decoder": [self._decoder, self._head],
        }

    def start_decoding(self, sources: Sources) -> DecoderCache:
        source, mask = self._load_sources(sources, self.device)
        caches = transformers.DynamicCache(), transformers.DynamicCache()
        encoded = self._encode(source, mask)
        return DecoderCache(encoded, mask, transformers.EncoderDecoderCache(*caches))

    def decode_step(self, tokens: Tensor, cache: DecoderCache) -> Tensor:
        source = cache.encoded, cache.source_mask
        hidden = self._decode(tokens[:, None], *source, cache.keys_and_values)
        return self._predict(hidden[:, 0])

    def reorder_cache(
        self, cache: DecoderCache, hypotheses: Tensor, sentences: Tensor | None
    ) -> None:
        cache.keys_and_values.self_attention_cache.reorder_cache(hypotheses)
        if sentences is not None:
            cache.keys_and_values.cross_attention_cache.reorder_cache(sentences)
            cache.encoded = cache.encoded[sentences]
            if cache.source_mask is not None:
                cache.source_mask = cache.source_mask[sentences]

    def _set_up(self, tokenizer: PretrainedTokenizer) -> None:
        self.decoder_start_id = self._spec.generation["decoder_start_token_id"]
        # T5 scales the decoder's output if its output layer is tied.
        is_scaled = getattr(self.network.config, "scale_decoder_outputs", False)
        self._output_scale: float = self.network.config.d_model**-0.5 if is_scaled else 1.0
        # OPUS-MT starts from a row of zeros. CTranslate2 assumes that, so the row must not train.
        start_row = self._decoder.embed_tokens.weight[self.decoder_start_id]
        self._starts_from_zeros = not start_row.any()

    @property
    def _encoder(self) -> Any:
        return self.network.base_model.encoder

    @property
    def _decoder(self) -> Any:
        return self.network.base_model.decoder

    def _get_output_weight(self, batch: PaddedBatch) -> Tensor:
        weight = super()._get_output_weight(batch)
        if self._starts_from_zeros and weight.requires_grad and torch.is_grad_enabled():
            weight, start = weight.view_as(weight), batch.decoder_input[0, :1]
            weight.register_hook(lambda gradient: gradient.index_fill(0, start, 0))
        return weight

    def _load_sources(
        self, sources: Sources, device: torch.device, word_dropout: float = 0.0
    ) -> tuple[Tensor, Tensor | None]:
        """Return the encoder's input, and its mask if it needs one."""
        source, mask = move_arrays(device, *pad_sentences(sources, self.special_ids.pad))
        self._drop_words(source, word_dropout)
        return source, mask[:, None, None]

    def _encode(self, source: Tensor, mask: Tensor | None) -> Tensor:
        encoded: Tensor = self._encoder(input_ids=source, attention_mask=mask).last_hidden_state
        return encoded

    def _decode(
        self, ids: Tensor, encoded: Tensor, mask: Tensor | None, cache: Any = None
    ) -> Tensor:
        hidden: Tensor = self._decoder(
            input_ids=ids,
            attention_mask=self._make_decoder_mask(ids, cache),
            encoder_hidden_states=encoded,
            cache=cache,
            use_cache=cache is not None,
            **({} if mask is None else {"encoder_attention_mask": mask}),
        ).last_hidden_state
        return hidden if self._output_scale == 1 else hidden * self._output_scale

    def _make_decoder_mask(self, ids: Tensor, cache: Any) -> Tensor | None:
        """Return a mask that spares transformers a wait for the device, where it needs one."""
        if cache is None:
            return None
        return ids.new_ones(1, 1, 1, cache.get_seq_length() + 1, dtype=torch.bool)

    def _compute_hidden(self, batch: PaddedBatch) -> Tensor:
        encoded, mask = self._encode(batch.source, batch.source_mask), batch.source_mask
        if len(encoded) < len(batch.decoder_input):
            encoded = torch.cat([encoded, encoded])
            mask = None if mask is None else torch.cat([mask, mask])
        hidden = self._decode(batch.decoder_input, encoded, mask)
        return hidden.flatten(0, 1).index_select(0, batch.target_places)
