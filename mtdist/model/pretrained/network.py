"""This module builds transformers' network around given weights, with PEFT's adapters if asked."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GradientCheckpointingLayer

from mtdist.config.sections.model import ModelConfig
from mtdist.model.pretrained.kernels import replace_kernels
from mtdist.model.pretrained.spec import (
    AUTO_CLASSES,
    DROPOUT_KEYS,
    LORA_ALPHA,
    OUTPUT_BIAS,
    PretrainedSpec,
    require_library,
)
from mtdist.text.pretrained.families.family import Architecture


def build_network(
    spec: PretrainedSpec,
    architecture: Architecture,
    attention: str,
    options: ModelConfig,
    weights: Mapping[str, Tensor],
) -> Any:
    """Return the network, whose parameters are `weights` themselves and not copies.

    Nothing is drawn at random, except for adapters that `weights` lack.
    """
    config: Any = transformers.AutoConfig.for_model(**spec.config)
    config.update({k: getattr(options, o) for k, o in DROPOUT_KEYS.items() if hasattr(config, k)})
    # Sharded ranks exchange weights layer by layer, so no rank may skip one.
    config.update({key: 0.0 for key in vars(config) if key.endswith("layerdrop")})
    with no_init_weights():  # the memory of these empty weights is never touched
        network = getattr(transformers, AUTO_CLASSES[architecture]).from_config(
            config, dtype=torch.float32, attn_implementation=attention
        )
    _assign_weights(network, spec, weights)
    replace_kernels(network)
    if options.lora_rank:
        _add_adapters(network, options.lora_rank, weights)
    return network


def list_layers(network: nn.Module) -> list[nn.Module]:
    """Return the layers of any encoder, and then those of the decoder."""
    return [m for m in network.modules() if isinstance(m, GradientCheckpointingLayer)]


def to_stored_name(name: str) -> str:
    """Return a parameter's name as transformers or PEFT would save it."""
    return name.replace(".base_layer.", ".").replace(".default.", ".")


def _assign_weights(network: Any, spec: PretrainedSpec, weights: Mapping[str, Tensor]) -> None:
    if hasattr(network, OUTPUT_BIAS):  # a buffer, which is stored and cast as a frozen weight is
        delattr(network, OUTPUT_BIAS)
        setattr(network, OUTPUT_BIAS, nn.Parameter(weights[OUTPUT_BIAS], requires_grad=False))
    assigned: dict[str, nn.Parameter] = {}
    for name, empty in list(network.named_parameters(remove_duplicate=False)):
        stored = spec.ties.get(name, name)
        if stored not in assigned:
            assigned[stored] = nn.Parameter(weights[stored], empty.requires_grad)
        path, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(path), attribute, assigned[stored])


def _add_adapters(network: Any, rank: int, weights: Mapping[str, Tensor]) -> None:
    """Freeze the network, and adapt each projection in its layers. Tied matrices are not in any."""
    require_library("peft")
    import peft

    inner = {m for layer in list_layers(network) for m in layer.modules() if type(m) is nn.Linear}
    targets = [name for name, module in network.named_modules() if module in inner]
    config = peft.LoraConfig(r=rank, lora_alpha=LORA_ALPHA, target_modules=targets)
    are_stored = f"{targets[0]}.lora_A.weight" in weights
    with no_init_weights() if are_stored else nullcontext():
        peft.inject_adapter_in_model(config, network)
    for name, parameter in network.named_parameters():
        if are_stored and ".lora_" in name:
            parameter.data = weights[to_stored_name(name)]
