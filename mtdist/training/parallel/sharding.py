"""This module shards a model with FSDP2. Each rank gathers whole weights one layer at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from mtdist.cluster.worker.group import Group
from mtdist.model.protocol import TranslationModel
from mtdist.training.parallel.gradients import Gradients
from mtdist.training.parallel.parameters import LocalTensors, Parameters, spill_to_disk


class ShardedParameters(Parameters):
    """Each rank holds some rows of every weight. Those of the trainable ones are the masters."""

    is_sharded = True

    def __init__(
        self,
        model: TranslationModel,
        device: torch.device,
        dtype: torch.dtype,
        gradient_dtype: torch.dtype,
        group: Group,
        *,
        offload: bool,
        scratch: Path | None,
    ) -> None:
        super().__init__(model, device, dtype)
        self._group = group
        if frozen := self._list_frozen():
            self._originals = spill_to_disk(frozen, scratch)
        for parameter in frozen.values():
            parameter.data = parameter.data.to(dtype)
        # The embeddings stay with the root, since FSDP mishandles weights tied across two units.
        for unit in [*model.layers(), model]:
            self._shard(unit, gradient_dtype, offload)
        self.trainable = {name: p for name, p in model.named_weights().items() if p.requires_grad}

    @property
    def masters(self) -> LocalTensors:  # type: ignore[override]
        return [*map(_to_local, self.trainable.values())]

    def gather(self, tensors: LocalTensors, *, keep: bool = True) -> dict[str, Tensor]:
        # DTensor's own method is a coalesced all-gather, which crashes gloo on CUDA tensors.
        group, gathered = self._group, {}
        for name, local in zip(self.trainable, tensors, strict=True):
            shape = self.trainable[name].shape
            rows = self._count_rows_per_rank(shape)
            padded = torch.zeros(rows, *shape[1:], device=group.transport_device)
            padded[: len(local)] = local
            whole = padded.new_empty(rows * group.world_size, *shape[1:])
            group.all_gather(whole, padded)
            if keep:
                gathered[name] = whole[: shape[0]].cpu()
        return gathered

    def fill(self, tensors: LocalTensors, values: Mapping[str, Tensor]) -> None:
        for name, local in zip(self.trainable, tensors, strict=True):
            first = self._group.rank * self._count_rows_per_rank(self.trainable[name].shape)
            local.copy_(values[name][first : first + len(local)])

    def copy_masters_to_model(self) -> None:
        """Do nothing, since FSDP casts from the master weights whenever it gathers a layer."""

    def _count_rows_per_rank(self, shape: torch.Size) -> int:
        return -(-shape[0] // self._group.world_size)

    def _shard(self, unit: nn.Module, gradient_dtype: torch.dtype, offload: bool) -> None:
        is_gpu = self.device.type == "cuda"
        sharded = fully_shard(
            unit,
            # A mesh with a group of its own would have torch's timeout instead of ours.
            mesh=DeviceMesh.from_group(dist.group.WORLD, self.device.type),  # type: ignore[arg-type]
            mp_policy=MixedPrecisionPolicy(self.dtype, gradient_dtype, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=is_gpu) if offload else OffloadPolicy(),
        )
        sharded.set_gradient_divide_factor(1)  # the step divides, by the gathered sample size
        sharded.set_force_sum_reduction_for_comms(True)
        # Without this, ranks that leave different parameters unused would scatter different sizes.
        if hasattr(sharded, "set_reduce_scatter_unused_params"):
            sharded.set_reduce_scatter_unused_params(True, recurse=False)
        else:  # torch 2.11 lacks the setting
            unit.register_forward_hook(_start_gradients_at_zero, prepend=True)
        sharded.set_custom_all_gather(_Collective(self._group.all_gather))  # type: ignore[arg-type]
        sharded.set_custom_reduce_scatter(_Collective(self._group.reduce_scatter))  # type: ignore[arg-type]


class ShardedGradients(Gradients):
    """These gradients are reduce-scattered in every pass, so that no rank holds all of them."""

    def __init__(self, parameters: ShardedParameters, group: Group) -> None:
        self._shards = list(parameters.trainable.values())
        self._device, self._group = parameters.device, group

    @property
    def totals(self) -> LocalTensors:
        # The parameters of a layer that has never run have no gradient.
        return [
            torch.zeros_like(_to_local(shard)) if shard.grad is None else _to_local(shard.grad)
            for shard in self._shards
        ]

    def clear(self) -> None:
        for shard in self._shards:
            shard.grad = None

    def add(self, loss: Tensor, *, is_last: bool) -> None:
        loss.backward()

    def sum_over_ranks(self) -> Tensor:
        # Take the norm by rows first, since one fp32 sum of millions of squares is inexact.
        norms = torch.cat([torch.atleast_2d(total).flatten(1).norm(dim=1) for total in self.totals])
        square = norms.double().square().sum().to(self._device)
        self._group.start_all_reduce(square)()
        return square.sqrt()


class _Collective:
    """This adapter sends FSDP's traffic through `Group`, which recognises a failing link."""

    def __init__(self, collective: Any) -> None:
        self._collective = collective

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        self._collective(output_tensor, input_tensor)


def _start_gradients_at_zero(unit: nn.Module, _: object, output: Tensor | Sequence[Tensor]) -> None:
    """Give the unit's whole weights gradients of zero, when backward reaches the unit.

    This forward hook must run before FSDP's own, which puts the shards back in the unit.
    """
    # The root also lists the weights of its layers, but those are shards again by now.
    weights = [p for p in unit.parameters() if p.requires_grad and not isinstance(p, DTensor)]

    def fill_with_zeros(_: Tensor) -> None:
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    result = output if isinstance(output, Tensor) else output[0]
    if result.requires_grad:
        result.register_hook(fill_with_zeros)


def _to_local(sharded: Any) -> Tensor:
    """Return this rank's slice of a DTensor, without copying it."""
    with torch.no_grad():
        local: Tensor = sharded.to_local()
    return local.detach()
