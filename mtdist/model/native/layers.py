"""This module holds the encoder and decoder layers. Their activations are [rows, width]."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtdist.config.sections.model import ModelConfig, StackShape
from mtdist.model.cpu.dropout import Dropout
from mtdist.model.cpu.library import call_kernel
from mtdist.model.cpu.linear import Ending, Linear, has_decoding_kernels
from mtdist.model.cpu.norms import LayerNorm
from mtdist.model.native.attention import CrossAttention, SelfAttention
from mtdist.model.native.kv_cache import LayerCache, SourceCache
from mtdist.model.native.packing import Packed

Block = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Block] = {
    "relu": torch.relu_,
    "gelu": F.gelu,
    "gelu_accurate": partial(F.gelu, approximate="tanh"),
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "linear": lambda x: x,
}
_KERNEL_ACTIVATIONS: dict[Block, Ending] = {torch.relu_: Ending.RELU, F.gelu: Ending.GELU}


class _Layer(nn.Module):
    """This base class holds the modules that encoder and decoder layers have in common."""

    def __init__(self, config: ModelConfig, shape: StackShape, *, causal: bool) -> None:
        super().__init__()
        self.pre_norm = shape.pre_norm
        self.activation = _ACTIVATIONS[config.activation_fn]
        self.dropout = Dropout(config.dropout)
        self.activation_dropout = Dropout(config.activation_dropout)
        self.self_attn = SelfAttention(
            shape.width, shape.heads, config.attention_dropout, causal=causal
        )
        self.self_attn_layer_norm = LayerNorm(shape.width)
        self.fc1 = Linear(shape.width, shape.ffn_width)
        self.fc2 = Linear(shape.ffn_width, shape.width)
        self.final_layer_norm = LayerNorm(shape.width)

    def _add_residual(self, x: Tensor, norm: Block, block: Block) -> Tensor:
        output: Tensor = self.dropout(block(norm(x) if self.pre_norm else x), residual=x)
        return output if self.pre_norm else norm(output)

    def _feed_forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.fc2(self.activation_dropout(self.activation(self.fc1(x))))
        return result


class EncoderLayer(_Layer):
    """An encoder layer applies self-attention and a feed-forward block."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.encoder, causal=False)

    def forward(self, x: Tensor, source: Packed) -> Tensor:
        x = self._add_residual(x, self.self_attn_layer_norm, lambda h: self.self_attn(h, source))
        return self._add_residual(x, self.final_layer_norm, self._feed_forward)


class DecoderLayer(_Layer):
    """A decoder layer applies causal self-attention, cross-attention and a feed-forward block."""

    def __init__(self, config: ModelConfig) -> None:
        shape = config.decoder
        super().__init__(config, shape, causal=True)
        self.encoder_attn = CrossAttention(
            shape.width, config.encoder.width, shape.heads, config.attention_dropout
        )
        self.encoder_attn_layer_norm = LayerNorm(shape.width)

    def forward(self, x: Tensor, target: Packed, encoder_output: Tensor, source: Packed) -> Tensor:
        return self._run_blocks(
            x,
            self_attention=lambda h: self.self_attn(h, target),
            cross_attention=lambda h: self.encoder_attn(h, target, encoder_output, source),
        )

    def step(self, x: Tensor, cache: LayerCache, source_kv: Tensor, source: SourceCache) -> Tensor:
        """Decode one token of each hypothesis. This may overwrite `x`."""
        if self.activation in _KERNEL_ACTIVATIONS and has_decoding_kernels(x) and not self.training:
            return self._step_in_kernel(x, cache, source_kv, source)
        return self._run_blocks(
            x,
            self_attention=lambda h: self.self_attn.step(h, cache),
            cross_attention=lambda h: self.encoder_attn.step(h, source_kv, source),
        )

    def _step_in_kernel(
        self, x: Tensor, cache: LayerCache, source_kv: Tensor, source: SourceCache
    ) -> Tensor:
        """Take a step in one call, since a small model would otherwise wait for Python."""
        assert source.spans
        own, cross, spans = self.self_attn, self.encoder_attn, source.spans.bounds
        blocks: list[tuple[LayerNorm, Linear, Linear]] = [
            (self.self_attn_layer_norm, own.qkv_proj, own.out_proj),
            (self.encoder_attn_layer_norm, cross.q_proj, cross.out_proj),
            (self.final_layer_norm, self.fc1, self.fc2),
        ]
        weights = [p for block in blocks for module in block for p in (module.weight, module.bias)]
        width, ffn_width = x.size(1), self.fc1.out_features
        scratch = x.new_empty(len(x), width + max(width, ffn_width))
        tensors = x, weights, cache.table, cache.newest, cache.rows, source_kv, spans, scratch
        sizes = *cache.rows.shape, len(spans), width, ffn_width, own.heads
        settings = self.pre_norm, _KERNEL_ACTIVATIONS[self.activation], self.final_layer_norm.eps
        call_kernel("step_decoder_layer", x.dtype, *tensors, *sizes, *settings)
        return x

    def _run_blocks(self, x: Tensor, self_attention: Block, cross_attention: Block) -> Tensor:
        x = self._add_residual(x, self.self_attn_layer_norm, self_attention)
        x = self._add_residual(x, self.encoder_attn_layer_norm, cross_attention)
        return self._add_residual(x, self.final_layer_norm, self._feed_forward)
