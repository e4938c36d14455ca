"""Choosing the device, and knowing which number formats are fast on it."""

import torch

from mtdist.config.common import DeviceConfig, Precision
from mtdist.errors import ConfigError

DTYPES: dict[Precision, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}


def pick_device(config: DeviceConfig, local_rank: int = 0) -> torch.device:
    if config.cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = config.device_id + local_rank, torch.cuda.device_count()
    if index >= count:
        raise ConfigError(
            f"There is no GPU {index}: this node has {count}, counted from 0. "
            "Check --device-id, --nprocs-per-node and CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(index)
    # cuDNN's attention builds a plan for each new shape, and nearly every batch has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})"


def fast_precisions(device: torch.device) -> list[Precision]:
    """The formats that the device has instructions for, best first."""
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return ["bf16", "fp16", "fp32"]
        has_tensor_cores = torch.cuda.get_device_capability(device) >= (7, 0)
        return ["fp16", "fp32"] if has_tensor_cores else ["fp32"]
    # Any AVX-512 CPU runs bf16, but without these instructions it is slower than fp32.
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return ["bf16", "fp32"] if avx512 and torch.cpu._is_avx512_bf16_supported() else ["fp32"]


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
