"""This module refuses a model whose weights and training state cannot fit on the device.

Activations are left out, since a batch that does not fit is computed in slices.
"""

from dataclasses import dataclass, replace

import psutil
import torch

from mtdist.config.commands.train import TrainConfig
from mtdist.errors import ConfigError
from mtdist.model.device import describe_device
from mtdist.model.protocol import TranslationModel

_FP32_BYTES = 4
_SUGGESTED_RANK = 16
_ACTIVATION_BYTES = 1e9  # flags are suggested only if they leave this much free


@dataclass(frozen=True)
class _Plan:
    """A plan says how many parameters a device holds, and in which form."""

    size: int
    trainable: int
    dtype: torch.dtype
    offloads: bool
    shards: int
    extra_vectors: int
    """The further vectors that --sync-every and --average-decay keep."""

    @property
    def bytes(self) -> float:
        """The memory for the computing weights, the gradient, the masters and two moments."""
        has_own_masters = self.dtype != torch.float32
        vectors = 1 if self.offloads else 3 + has_own_masters + self.extra_vectors
        weights = self.size * self.dtype.itemsize
        share = (weights + self.trainable * vectors * _FP32_BYTES) / self.shards
        return share + weights * (self.shards > 1)  # a sharded run validates with a whole model


def require_room(
    model: TranslationModel,
    config: TrainConfig,
    device: torch.device,
    dtype: torch.dtype,
    world_size: int,
) -> None:
    """Raise a ConfigError that names the need, the room, and the flags with which it would fit."""
    is_sharded = config.parallel.ddp_backend == "fully_sharded"
    plan = _Plan(
        sum(p.numel() for p in model.parameters()),
        sum(p.numel() for p in model.parameters() if p.requires_grad),
        dtype,
        config.parallel.cpu_offload and device.type != "cpu",
        world_size if is_sharded else 1,
        2 * (config.link.sync_every > 1 and world_size > 1)
        + bool(config.optimization.average_decay),
    )
    if plan.bytes <= (room := measure_room(device)):
        return
    fitting = [
        f"{flags} ({other.bytes / 1e9:.1f} GB)"
        for flags, other in _list_smaller_plans(plan, model, config, device, world_size).items()
        if other.bytes + _ACTIVATION_BYTES <= room
    ]
    raise ConfigError(
        f"{describe_device(device)} has too little memory for this model. Its weights and training "
        f"state need {plan.bytes / 1e9:.1f} GB, and there is room for {room / 1e9:.1f} GB.\n"
        + (f"Each of these would fit: {'; '.join(fitting)}." if fitting else "Use a smaller model.")
    )


def measure_room(device: torch.device) -> int:
    """Return the bytes that this process can have on the device."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return psutil.virtual_memory().total + psutil.swap_memory().total


def _list_smaller_plans(
    plan: _Plan, model: TranslationModel, config: TrainConfig, device: torch.device, world_size: int
) -> dict[str, _Plan]:
    embeddings = {p for module in model.parts()["embeddings"] for p in module.parameters()}
    frozen = sum(p.numel() for p in embeddings if p.requires_grad)
    plans = {"--freeze embeddings": replace(plan, trainable=plan.trainable - frozen)}
    if model.is_pretrained and not config.model.lora_rank:
        matrices = (p for layer in model.layers() for p in layer.parameters() if p.dim() == 2)
        size = _SUGGESTED_RANK * sum(sum(matrix.shape) for matrix in matrices)
        adapted = replace(plan, size=plan.size + size, trainable=size)
        plans[f"--lora-rank {_SUGGESTED_RANK}"] = adapted
    if device.type != "cpu":
        plans["--cpu-offload"] = replace(plan, offloads=True)
    plans["--ddp-backend fully_sharded"] = replace(plan, shards=world_size)
    return {flags: other for flags, other in plans.items() if other.bytes < plan.bytes}
