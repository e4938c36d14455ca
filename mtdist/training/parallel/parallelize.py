"""This module is the one place where a model is compiled, checkpointed, sharded and offloaded."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mtdist.cluster.worker.group import Group
from mtdist.config.sections.parallel import LinkConfig, ParallelConfig
from mtdist.model.protocol import TranslationModel
from mtdist.torch_internals import configure_compiler, mark_dynamic, unwrap_compiler_error
from mtdist.training.parallel.gradients import Gradients, ReplicatedGradients
from mtdist.training.parallel.parameters import FlatParameters, Parameters

logger = logging.getLogger(__name__)


def parallelize(
    model: TranslationModel,
    config: ParallelConfig,
    link: LinkConfig,
    device: torch.device,
    dtype: torch.dtype,
    group: Group,
    scratch: Path | None = None,
) -> tuple[Parameters, Gradients]:
    """Prepare `model` for training on `device`, in place, and return its weights and gradients.

    Each layer is compiled first, then checkpointed, then sharded. In that order the compiler never
    sees FSDP's hooks, and recomputing activations does not gather the weights again.
    No module is wrapped in another, so the weights keep their names.
    """
    should_compile = config.compile and _all_can_compile(device, group)
    for layer in model.layers():
        forward = _compile_layer(layer, model) if should_compile else layer.forward
        if config.checkpoint_activations:
            forward = partial(checkpoint, forward, use_reentrant=False)
        if should_compile or config.checkpoint_activations:
            layer.forward = partial(_dispatch_by_mode, layer, forward, layer.forward)

    if config.ddp_backend == "fully_sharded" and group.world_size > 1:
        from mtdist.training.parallel.sharding import (  # a slow import
            ShardedGradients,
            ShardedParameters,
        )

        gradient_dtype = torch.bfloat16 if link.grad_compress == "bf16" else torch.float32
        sharded = ShardedParameters(
            model, device, dtype, gradient_dtype, group, offload=config.cpu_offload, scratch=scratch
        )
        return sharded, ShardedGradients(sharded, group)
    if config.ddp_backend == "fully_sharded":
        logger.info("there is one rank, so it holds the whole model")
    flat = FlatParameters(model, device, dtype, offload=config.cpu_offload, scratch=scratch)
    reducing_group = group if link.sync_every == 1 else Group()
    return flat, ReplicatedGradients(flat, reducing_group, link.grad_compress)


def _dispatch_by_mode(
    layer: nn.Module,
    forward: Callable[..., Tensor],
    plain_forward: Callable[..., Tensor],
    *inputs: object,
    **named_inputs: object,
) -> Tensor:
    """Use `forward` only in training. Validation would compile the layer again, for no gain."""
    return (forward if layer.training else plain_forward)(*inputs, **named_inputs)


def _compile_layer(layer: nn.Module, model: TranslationModel) -> Callable[..., Tensor]:
    """Compile a layer's forward for any batch shape. Widths stay static, for better kernels."""
    configure_compiler()
    compiled: Callable[..., Tensor] = torch.compile(layer.forward)

    def forward(*inputs: object, **named_inputs: object) -> Tensor:
        mark_dynamic(model.list_dynamic_dimensions(*inputs, *named_inputs.values()))
        return compiled(*inputs, **named_inputs)

    return forward


def _all_can_compile(device: torch.device, group: Group) -> bool:
    """Tell whether torch.compile works on every rank.

    Either all ranks compile or none does. Compiled dropout draws different masks, and an update
    must not depend on which rank computes a micro-batch.
    """
    failure = None
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # from any of a dozen layers between torch and a C++ compiler
        failure = str(unwrap_compiler_error(error)).strip().partition("\n")[0]
    for rank, found in enumerate(group.all_gather_list(failure)):
        if found is not None:
            logger.warning("going on without --compile, which fails on rank %d: %s", rank, found)
            return False
    return True
