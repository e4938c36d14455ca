"""This module computes fairseq's transformer on packed rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mtdist.config.sections.model import ModelConfig, StackShape
from mtdist.config.sections.optimization import ModelPart
from mtdist.model.cpu.dropout import Dropout
from mtdist.model.cpu.embedding import Embedding
from mtdist.model.cpu.linear import Linear, matmul
from mtdist.model.cpu.norms import LayerNorm
from mtdist.model.cross_entropy import Loss, normalize_logits
from mtdist.model.loss import compute_output_loss, score_labels
from mtdist.model.native.kv_cache import KVCache, SourceCache
from mtdist.model.native.layers import DecoderLayer, EncoderLayer
from mtdist.model.native.packing import FIRST_POSITION, Batch, Packed, pack, pack_pairs
from mtdist.model.protocol import IdLists, TranslationModel
from mtdist.text.dictionary import FAIRSEQ_SPECIAL_IDS, PAD

_FUSED_PROJECTIONS = {"qkv_proj": 3, "kv_proj": 2}


class SinusoidalPositions(nn.Module):
    """These are fairseq's fixed position embeddings, with all the sines before all the cosines."""

    table: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        half = width // 2
        frequencies = torch.exp(torch.arange(half) * -(math.log(10000) / (half - 1)))
        angles = torch.arange(size)[:, None] * frequencies
        table = torch.cat([angles.sin(), angles.cos(), torch.zeros(size, width % 2)], dim=1)
        self.register_buffer("table", table, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        return self.table.index_select(0, positions)


class _Stack(nn.Module):
    """This base class embeds tokens, which the encoder and the decoder do in the same way."""

    def __init__(self, config: ModelConfig, shape: StackShape, embed_tokens: Embedding) -> None:
        super().__init__()
        self.embed_tokens = embed_tokens
        self.embed_scale = 1.0 if config.no_scale_embedding else math.sqrt(shape.width)
        self.embed_positions: nn.Module | None = None
        if not config.no_token_positional_embeddings:
            size = FIRST_POSITION + shape.max_positions
            self.embed_positions = (
                Embedding(size, shape.width, PAD)
                if shape.learned_positions
                else SinusoidalPositions(size, shape.width)
            )
        self.layernorm_embedding = _make_norm_if(config.layernorm_embedding, shape.width)
        self.dropout = Dropout(config.dropout)

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.embed_tokens(tokens)
        if self.embed_positions is None:
            x = x * self.embed_scale
        else:
            x = torch.add(self.embed_positions(positions), x, alpha=self.embed_scale)
        result: Tensor = self.dropout(self.layernorm_embedding(x))
        return result


class Encoder(_Stack):
    """The encoder turns packed sources into [rows, width]."""

    def __init__(self, config: ModelConfig, embed_tokens: Embedding) -> None:
        shape = config.encoder
        super().__init__(config, shape, embed_tokens)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(shape.layers))
        self.layer_norm = _make_norm_if(shape.pre_norm, shape.width)

    def forward(self, source: Packed) -> Tensor:
        x = self._embed(source.tokens, source.positions)
        for layer in self.layers:
            x = layer(x, source)
        result: Tensor = self.layer_norm(x)
        return result


@dataclass
class DecoderCache:
    """This cache holds the keys and values that decoding keeps between steps."""

    kv_cache: KVCache
    source: SourceCache


class Decoder(_Stack):
    """The decoder reads whole targets (`forward`), or one token at a time (`step`)."""

    def __init__(self, config: ModelConfig, embed_tokens: Embedding) -> None:
        shape = config.decoder
        super().__init__(config, shape, embed_tokens)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(shape.layers))
        self.layer_norm = _make_norm_if(shape.pre_norm, shape.width)
        self.output_projection = Linear(shape.width, embed_tokens.num_embeddings, bias=False)
        if config.share_all_embeddings or config.share_decoder_input_output_embed:
            self.output_projection.weight = embed_tokens.weight
        else:
            nn.init.normal_(self.output_projection.weight, std=shape.width**-0.5)

    def forward(self, target: Packed, encoder_output: Tensor, source: Packed) -> Tensor:
        x = self._embed(target.tokens, target.positions)
        for layer in self.layers:
            x = layer(x, target, encoder_output, source)
        result: Tensor = self.layer_norm(target.select_tokens(x))
        return result

    def start(self, encoder_output: Tensor, source: Packed) -> DecoderCache:
        """Project the source for every layer, and return it with an empty KV cache."""
        kv = [layer.encoder_attn.kv_proj(encoder_output) for layer in self._layers()]
        kv_cache = KVCache(len(kv), self.embed_tokens.embedding_dim, like=encoder_output)
        return DecoderCache(kv_cache, SourceCache(kv, source))

    def step(self, tokens: Tensor, cache: DecoderCache) -> Tensor:
        """Read one token of each hypothesis, and return the fp32 log probabilities of the next."""
        x = self._embed(tokens, tokens.new_full((1,), FIRST_POSITION + cache.kv_cache.length))
        views = cache.kv_cache.advance(len(tokens))
        for layer, view, source_kv in zip(self._layers(), views, cache.source.kv, strict=True):
            x = layer.step(x, view, source_kv, cache.source)
        return self.predict(self.layer_norm(x))

    def predict(self, hidden: Tensor) -> Tensor:
        """Return the fp32 log probabilities that follow from [rows, width] of output."""
        layer = self.output_projection
        return normalize_logits(matmul(hidden, layer.weight.T, in_int8=layer.in_int8))

    def _layers(self) -> list[DecoderLayer]:
        return list(self.layers)  # type: ignore[arg-type]


class Transformer(TranslationModel):
    """This is fairseq's transformer. It has the special ids of fairseq's dictionaries built in."""

    special_ids = FAIRSEQ_SPECIAL_IDS
    decoder_start_id = special_ids.eos

    def __init__(self, config: ModelConfig, source_size: int, target_size: int) -> None:
        """Draw random weights for vocabularies of these two sizes."""
        super().__init__()
        self.config = config
        self.max_source_positions = config.max_source_positions
        self.max_target_positions = config.max_target_positions
        self.encoder = Encoder(config, Embedding(source_size, config.encoder.width, PAD))
        shared = self.encoder.embed_tokens if config.share_all_embeddings else None
        self.decoder = Decoder(config, shared or Embedding(target_size, config.decoder.width, PAD))

    def make_batch(
        self, sources: IdLists, targets: IdLists, device: torch.device, word_dropout: float = 0.0
    ) -> Batch:
        batch = pack_pairs(sources, targets, device, self._dtype)
        batch.drop_words(word_dropout)
        return batch

    def forward(
        self,
        batch: Batch,
        label_smoothing: float = 0.0,
        gradient_scale: float = 1.0,
        rdrop_alpha: float = 0.0,
    ) -> Loss:
        hidden, layer = self._compute_hidden(batch), self.decoder.output_projection
        settings = label_smoothing, gradient_scale, rdrop_alpha
        return compute_output_loss(
            hidden, layer.weight, batch.target, *settings, in_int8=layer.in_int8
        )

    def layers(self) -> list[nn.Module]:
        return [*self.encoder.layers, *self.decoder.layers]

    def list_dynamic_dimensions(self, *layer_inputs: Tensor | Packed) -> list[tuple[Tensor, int]]:
        return [
            dimension
            for x in layer_inputs
            for dimension in (x.list_dynamic_dimensions() if isinstance(x, Packed) else [(x, 0)])
        ]

    def parts(self) -> Mapping[ModelPart, list[nn.Module]]:
        embeddings = [module for module in self.modules() if isinstance(module, Embedding)]
        return {
            "embeddings": [*embeddings, self.decoder.output_projection],
            "encoder": [self.encoder],
            "decoder": [self.decoder],
        }

    def count_fused_matrices(self, name: str) -> int:
        return _FUSED_PROJECTIONS.get(name.split(".")[-2], 1)

    def start_decoding(self, sources: IdLists) -> DecoderCache:
        source = pack(sources, self.device, self._dtype)
        return self.decoder.start(self.encoder(source), source)

    def decode_step(self, tokens: Tensor, cache: DecoderCache) -> Tensor:
        return self.decoder.step(tokens, cache)

    def reorder_cache(
        self, cache: DecoderCache, hypotheses: Tensor, sentences: Tensor | None
    ) -> None:
        cache.kv_cache.reorder(hypotheses)
        if sentences is not None:
            cache.source.keep(sentences)

    def score_targets(self, sources: IdLists, targets: IdLists) -> Tensor:
        batch = self.make_batch(sources, targets, self.device)
        hidden = self._compute_hidden(batch)
        return score_labels(self.decoder.predict, hidden, batch.target)

    @property
    def _dtype(self) -> torch.dtype:
        return self.decoder.output_projection.weight.dtype

    def _compute_hidden(self, batch: Batch) -> Tensor:
        """Return the decoder's output before the output layer, as [rows, width]."""
        encoded, source = self.encoder(batch.source), batch.source
        if batch.repeated_source:
            encoded, source = source.repeat(encoded), batch.repeated_source
        hidden: Tensor = self.decoder(batch.decoder_input, encoded, source)
        return hidden


def _make_norm_if(is_enabled: bool, width: int) -> nn.Module:
    return LayerNorm(width) if is_enabled else nn.Identity()
