"""This module presents a transformers encoder-decoder as a `TranslationModel`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from mtdist.config.sections.model import ModelConfig
from mtdist.config.sections.optimization import ModelPart
from mtdist.model.cpu.embedding import look_up_rows
from mtdist.model.cpu.linear import matmul
from mtdist.model.cross_entropy import Loss, normalize_logits
from mtdist.model.loss import ROW_MULTIPLE, RowCorrections, compute_output_loss, score_labels
from mtdist.model.pretrained.network import build_network, list_layers, to_stored_name
from mtdist.model.pretrained.spec import NEW_ROWS_PREFIX, OUTPUT_BIAS, PretrainedSpec
from mtdist.model.protocol import IdLists, TranslationModel
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer


class PaddedBatch(NamedTuple):
    """This batch holds sentences that are padded at their ends, as [sentences, length]."""

    source: Tensor
    source_mask: Tensor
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
    source_mask: Tensor
    keys_and_values: Any


class PretrainedModel(TranslationModel):
    """This model runs transformers' encoder and decoder, and then mtdist's own output step."""

    is_pretrained = True

    def __init__(
        self,
        spec: PretrainedSpec,
        options: ModelConfig,
        tokenizer: PretrainedTokenizer,
        weights: Mapping[str, Tensor],
    ) -> None:
        super().__init__()
        self.network = build_network(spec, options, weights)
        self.special_ids, self._spec = tokenizer.special_ids, spec
        self.decoder_start_id = spec.generation["decoder_start_token_id"]
        self.max_source_positions = options.max_source_positions
        self.max_target_positions = options.max_target_positions
        ids = tokenizer.vocabulary.ids["source"]
        self._undroppable = [ids[token] for token in tokenizer.description.special]
        # T5 scales the decoder's output if its output layer is tied.
        is_scaled = getattr(self.network.config, "scale_decoder_outputs", False)
        self._output_scale: float = self.network.config.d_model**-0.5 if is_scaled else 1.0
        # OPUS-MT starts from a row of zeros. CTranslate2 assumes that, so the row must not train.
        start_row = self._decoder.embed_tokens.weight[self.decoder_start_id]
        self._starts_from_zeros = not start_row.any()
        self.new_rows = nn.ParameterList()
        if spec.new_rows:
            self._add_corrections(weights)

    def named_weights(self) -> dict[str, nn.Parameter]:
        named = {to_stored_name(name): p for name, p in self.network.named_parameters()}
        named = {self._spec.ties.get(name, name): p for name, p in named.items()}
        corrections = zip(self._spec.token_matrices, self.new_rows, strict=False)
        return {NEW_ROWS_PREFIX + name: p for name, p in corrections} | named

    def make_batch(
        self, sources: IdLists, targets: IdLists, device: torch.device, word_dropout: float = 0.0
    ) -> PaddedBatch:
        pad, start = self.special_ids.pad, self.decoder_start_id
        source, source_mask = _pad(sources, pad)
        decoder_input, target_mask = _pad([[start, *ids[:-1]] for ids in targets], pad)
        places = np.flatnonzero(target_mask)
        places = np.pad(places, (0, -len(places) % ROW_MULTIPLE))
        arrays = source, source_mask[:, None, None], decoder_input, places, np.concatenate(targets)
        batch = PaddedBatch(*(torch.from_numpy(array).to(device) for array in arrays))
        for tokens in (batch.source, batch.decoder_input) if word_dropout else ():
            is_drawn = torch.rand(tokens.shape, device=device) < word_dropout
            is_word = ~torch.isin(tokens, tokens.new_tensor(self._undroppable))
            tokens.masked_fill_(is_drawn & is_word, self.special_ids.unk)
        return batch

    def forward(
        self,
        batch: PaddedBatch,
        label_smoothing: float = 0.0,
        gradient_scale: float = 1.0,
        rdrop_alpha: float = 0.0,
    ) -> Loss:
        hidden, weight = self._compute_hidden(batch), self.network.lm_head.weight
        if self._starts_from_zeros and weight.requires_grad and torch.is_grad_enabled():
            weight, start = weight.view_as(weight), batch.decoder_input[0, :1]
            weight.register_hook(lambda gradient: gradient.index_fill(0, start, 0))
        settings = label_smoothing, gradient_scale, rdrop_alpha
        return compute_output_loss(
            hidden, weight, batch.target, *settings, bias=self._bias, corrections=self._corrections
        )

    def layers(self) -> list[nn.Module]:
        return list_layers(self.network)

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
        head = self.network.lm_head
        return {
            "embeddings": [*embeddings, head],
            "encoder": [self._encoder],
            "decoder": [self._decoder, head],
        }

    def start_decoding(self, sources: IdLists) -> DecoderCache:
        padded = _pad(sources, self.special_ids.pad)
        source, mask = (torch.from_numpy(array).to(self.device) for array in padded)
        caches = transformers.DynamicCache(), transformers.DynamicCache()
        encoded = self._encode(source, mask := mask[:, None, None])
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
            cache.source_mask = cache.source_mask[sentences]

    def score_targets(self, sources: IdLists, targets: IdLists) -> Tensor:
        batch = self.make_batch(sources, targets, self.device)
        return score_labels(self._predict, self._compute_hidden(batch), batch.target)

    @property
    def _encoder(self) -> Any:
        return self.network.base_model.encoder

    @property
    def _decoder(self) -> Any:
        return self.network.base_model.decoder

    @property
    def _bias(self) -> Tensor | None:
        bias: Tensor | None = getattr(self.network, OUTPUT_BIAS, None)
        return None if bias is None else bias[0]

    @property
    def _corrections(self) -> RowCorrections | None:
        if not self.new_rows:
            return None
        return RowCorrections(self._new_ids, self.new_rows[self._find_correction("lm_head")])

    @property
    def _new_ids(self) -> Tensor:
        return torch.tensor(self._spec.new_rows).to(self.device, non_blocking=True)

    def _encode(self, source: Tensor, mask: Tensor) -> Tensor:
        encoded: Tensor = self._encoder(input_ids=source, attention_mask=mask).last_hidden_state
        return encoded

    def _decode(self, ids: Tensor, encoded: Tensor, mask: Tensor, cache: Any = None) -> Tensor:
        seen = None if cache is None else mask.new_ones(1, 1, 1, cache.get_seq_length() + 1)
        hidden: Tensor = self._decoder(
            input_ids=ids,
            attention_mask=seen,
            encoder_hidden_states=encoded,
            encoder_attention_mask=mask,
            cache=cache,
            use_cache=cache is not None,
        ).last_hidden_state
        return hidden if self._output_scale == 1 else hidden * self._output_scale

    def _compute_hidden(self, batch: PaddedBatch) -> Tensor:
        """Return the decoder's output for each target token, as [rows, width]."""
        encoded, mask = self._encode(batch.source, batch.source_mask), batch.source_mask
        if len(encoded) < len(batch.decoder_input):
            encoded, mask = torch.cat([encoded, encoded]), torch.cat([mask, mask])
        hidden = self._decode(batch.decoder_input, encoded, mask)
        return hidden.flatten(0, 1).index_select(0, batch.target_places)

    def _predict(self, hidden: Tensor) -> Tensor:
        """Return the log probabilities of the next token, as [rows, vocabulary] in fp32."""
        logits = matmul(hidden, self.network.lm_head.weight.T)
        if (bias := self._bias) is not None:
            logits += bias
        if corrections := self._corrections:
            logits[:, corrections.ids] += hidden @ corrections.rows.T
        return normalize_logits(logits)

    def _add_corrections(self, weights: Mapping[str, Tensor]) -> None:
        for name in self._spec.token_matrices:
            zeros = torch.zeros(len(self._spec.new_rows), weights[name].size(1))
            self.new_rows.append(nn.Parameter(weights.get(NEW_ROWS_PREFIX + name, zeros)))
        for name, module in self.network.named_modules(remove_duplicate=False):
            if module in (self._encoder.embed_tokens, self._decoder.embed_tokens):
                module.register_forward_hook(partial(self._correct, self._find_correction(name)))

    def _find_correction(self, module_name: str) -> int:
        name = f"{module_name}.weight"
        return list(self._spec.token_matrices).index(self._spec.ties.get(name, name))

    def _correct(self, index: int, module: nn.Module, inputs: tuple[Tensor], x: Tensor) -> Tensor:
        """Add the corrections of any new tokens to their embeddings."""
        ids, new_ids = inputs[0], self._new_ids
        places = torch.searchsorted(new_ids, ids.contiguous()).clamp_(max=len(new_ids) - 1)
        scale = (new_ids[places] == ids)[..., None] * getattr(module, "embed_scale", 1)
        return x + look_up_rows(self.new_rows[index], places) * scale.to(x.dtype)


def _pad(sentences: IdLists, pad: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sentences as one matrix, and the mask of their own tokens."""
    lengths = np.array([len(ids) for ids in sentences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full(mask.shape, pad)
    padded[mask] = np.concatenate(sentences)
    return padded, mask
