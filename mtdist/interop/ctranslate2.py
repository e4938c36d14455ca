"""This module exports a model for CTranslate2, by filling in its `TransformerSpec`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtdist.errors import ConfigError
from mtdist.interop.export_job import BEAM, ExportJob
from mtdist.interop.export_tokenizer import list_distinct_symbols, write_subword_files
from mtdist.interop.fairseq.weights import OUTPUT_MATRIX
from mtdist.interop.usage_example import (
    UsageExample,
    format_language_parameter,
    generate_tokenizer_code,
    list_packages,
)

_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "gelu_accurate": "GELUTanh",
    "gelu_fast": "GELUTanh",
    "tanh": "Tanh",
    "linear": "RELU",  # see `_express_linear_as_relu`
}

_EXAMPLE = """
{imports}

folder = {folder!r}
# device='cuda' also needs cuBLAS 12 on the library path, which pip does not install with it.
translator = ctranslate2.Translator(folder, device='cpu')
{tokenizer_code}

def translate(sentences{language}):
    results = translator.translate_batch(
        [split(sentence{language}) for sentence in sentences],
        beam_size={beam}, max_input_length={max_input}, max_decoding_length={max_output},
    )
    return [join(result.hypotheses[0]) for result in results]
"""


def write_ctranslate2(job: ExportJob) -> UsageExample:
    """Write the model and its subword files, and return the example that uses them."""
    try:
        from ctranslate2 import specs
    except ImportError:
        raise ConfigError("--to ctranslate2 needs: pip install ctranslate2") from None
    model, weights = job.checkpoint.model_config, job.untie_weights()
    if model.activation_fn == "linear":
        weights = _express_linear_as_relu(weights)
    spec_classes = {
        "encoder": specs.TransformerEncoderSpec,
        "decoder": specs.TransformerDecoderSpec,
    }
    stacks = {}
    for name, shape in job.stacks.items():
        stacks[name] = stack = spec_classes[name](
            shape.layers,
            shape.heads,
            pre_norm=shape.pre_norm,
            activation=specs.Activation[_ACTIVATIONS[model.activation_fn]],
            layernorm_embedding=model.layernorm_embedding,
        )
        stack.scale_embeddings = not model.no_scale_embedding
        stack.position_encodings.encodings = job.build_position_table(name).numpy()
        _StackFiller(weights, name).fill_stack(stack)
    stacks["decoder"].projection.weight = _copy_to_array(weights[OUTPUT_MATRIX])

    spec = specs.TransformerSpec(**stacks)
    spec.config.decoder_start_token = spec.config.eos_token
    spec.config.add_source_eos = True
    source, target = job.tokenizer.sides
    spec.register_source_vocabulary(list_distinct_symbols(source.dictionary))
    spec.register_target_vocabulary(list_distinct_symbols(target.dictionary))
    spec.validate()
    spec.optimize(job.config.quantization)
    spec.save(str(job.staging))
    write_subword_files(job.tokenizer, job.staging)
    return _build_example(job)


class _StackFiller:
    """This class copies the encoder's or the decoder's weights into its part of the spec."""

    def __init__(self, weights: Mapping[str, Tensor], module: str) -> None:
        self._weights, self._module = weights, module

    def fill_stack(self, stack: Any) -> None:
        is_encoder = isinstance(stack.embeddings, list)
        embeddings = stack.embeddings[0] if is_encoder else stack.embeddings
        embeddings.weight = self._copy_weight("embed_tokens.weight")
        for norm in ("layernorm_embedding", "layer_norm"):
            if hasattr(stack, norm):
                self._fill_norm(getattr(stack, norm), norm)
        for index, layer in enumerate(stack.layer):
            name = f"layers.{index}"
            self._fill_attention(layer.self_attention, f"{name}.self_attn", "qkv", "out")
            if not is_encoder:
                self._fill_attention(layer.attention, f"{name}.encoder_attn", "q", "kv", "out")
            self._fill_linear(layer.ffn.linear_0, f"{name}.fc1")
            self._fill_linear(layer.ffn.linear_1, f"{name}.fc2")
            self._fill_norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")

    def _fill_attention(self, attention: Any, name: str, *projections: str) -> None:
        for linear, projection in zip(attention.linear, projections, strict=True):
            self._fill_linear(linear, f"{name}.{projection}_proj")
        self._fill_norm(attention.layer_norm, f"{name}_layer_norm")

    def _fill_linear(self, linear: Any, name: str) -> None:
        linear.weight = self._copy_weight(f"{name}.weight")
        linear.bias = self._copy_weight(f"{name}.bias")

    def _fill_norm(self, norm: Any, name: str) -> None:
        norm.gamma = self._copy_weight(f"{name}.weight")
        norm.beta = self._copy_weight(f"{name}.bias")

    def _copy_weight(self, name: str) -> Any:
        return _copy_to_array(self._weights[f"{self._module}.{name}"])


def _copy_to_array(tensor: Tensor) -> Any:
    return tensor.numpy().copy()  # CTranslate2 quantizes in place


def _express_linear_as_relu(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rewrite layers without an activation, which CTranslate2 lacks, as relu(x) - relu(-x)."""
    doubled = {".fc1.weight": 0, ".fc1.bias": 0, ".fc2.weight": 1}
    return weights | {
        name: torch.cat([tensor, -tensor], dimension)
        for name, tensor in weights.items()
        for suffix, dimension in doubled.items()
        if name.endswith(suffix)
    }


def _build_example(job: ExportJob) -> UsageExample:
    imports, tokenizer_code = generate_tokenizer_code(job.tokenizer, job.language_tags)
    code = _EXAMPLE.format(
        imports="\n".join(["import ctranslate2", *imports]),
        folder=str(job.config.output),
        tokenizer_code=tokenizer_code,
        language=format_language_parameter(job.language_tags),
        beam=BEAM,
        max_input=job.checkpoint.model_config.max_source_positions,
        max_output=job.max_output_tokens,
    )
    return UsageExample(["ctranslate2", *list_packages(job.tokenizer)], code)
