"""This module chooses the device, and knows which precisions are fast on it."""

import os
import re
import socket
import warnings

import numpy as np
import torch

from mtdist.config.sections.device import DeviceChoice, Precision
from mtdist.errors import ClusterError, ConfigError
from mtdist.model.cards import (
    TORCH_VERSION,
    Card,
    CardError,
    choose_build,
    find_cards,
    supports_all,
)
from mtdist.model.cpu.int8 import has_int8_kernel
from mtdist.torch_internals import has_amx, has_avx512_bf16

# The values of CUDA_VISIBLE_DEVICES by which users, and Slurm, ask for no GPU.
_NO_VISIBLE_DEVICES = ("", "-1", "NoDevFiles")
# How torch's host allocator, the CUDA driver, cuBLAS, C++ and oneDNN report a lack of memory.
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator|out of memory|ALLOC_FAILED|bad_alloc|could not \w+ a primitive$"
)

DTYPES: dict[Precision, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "int8": torch.bfloat16,  # only the products with weight matrices are computed in int8
}


def pick_device(choice: DeviceChoice, local_rank: int = 0) -> torch.device:
    """Return this rank's GPU, or the CPU if there is no GPU. A broken GPU raises an error."""
    if choice.cpu:
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in _NO_VISIBLE_DEVICES:
            cause = str(caught_warnings[0].message) if caught_warnings else "torch finds no GPU"
            cause = cause if torch.version.cuda else "this torch was built without CUDA"
            if cards := _find_cards_or_fail(cause):
                raise _make_unusable_gpu_error(cause, _suggest_remedy(cards))
        return torch.device("cpu")
    if choice.device_id >= count:
        raise ConfigError(
            f"There is no GPU {choice.device_id}: this node has {count}, counted from 0. "
            "Check --device-id and CUDA_VISIBLE_DEVICES."
        )
    # Slurm may show each of a node's ranks only its own GPU.
    device = torch.device("cuda", choice.device_id + local_rank % (count - choice.device_id))
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add(1).item()
    # This torch has no kernels for the card, or the card is full or taken by another program.
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise _make_unusable_gpu_error(
            str(error), _suggest_remedy(_find_cards_or_fail(str(error)))
        ) from None
    # cuDNN's attention builds a plan for each new shape, and nearly every batch has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})"


def list_fast_precisions(device: torch.device) -> list[Precision]:
    """Return the precisions that the device has instructions for, best first."""
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return ["bf16", "fp16", "fp32"]
        has_tensor_cores = torch.cuda.get_device_capability(device) >= (7, 0)
        return ["fp16", "fp32"] if has_tensor_cores else ["fp32"]
    # Any AVX-512 CPU runs bf16, but without these instructions it is slower than fp32.
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return ["bf16", "fp32"] if avx512 and has_avx512_bf16() else ["fp32"]


def has_fast_int8(device: torch.device) -> bool:
    """Tell whether the int8 kernel runs on the device. AMX has a higher peak in bf16."""
    return device.type == "cpu" and not has_amx() and has_int8_kernel()


def get_default_generator(device: torch.device) -> torch.Generator:
    """Return the generator from which dropout draws on this device."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def move_arrays(device: torch.device, *arrays: np.ndarray) -> list[torch.Tensor]:
    """Return the arrays as tensors on the device. The host does not wait for them."""
    return [torch.from_numpy(array).to(device, non_blocking=True) for array in arrays]


def is_out_of_memory(error: Exception) -> bool:
    """Tell whether `error` reports a lack of memory, on the host or on the device."""
    has_memory_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return has_memory_type or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


def _find_cards_or_fail(cause: str) -> list[Card]:
    """Return the cards. If they cannot be read, report that as the remedy for `cause`."""
    try:
        return find_cards()
    except CardError as error:
        raise _make_unusable_gpu_error(cause, str(error)) from None


def _suggest_remedy(cards: list[Card]) -> str:
    if not cards:
        return "nvidia-smi shows no card. Once it does, scripts/install.sh picks its torch."
    if supports_all(torch.version.cuda, cards):
        return (
            f"This build of torch suits {cards[0]}. Check CUDA_VISIBLE_DEVICES, and in nvidia-smi "
            "whether other programs hold the card. After a suspend or a driver update, reboot."
        )
    try:
        build = choose_build(cards)
    except CardError as error:
        return str(error)
    return (
        f"For {', '.join(map(str, dict.fromkeys(cards)))}, install torch's {build} build:\n"
        f"  in a clone:   MTDIST_TORCH_BUILD={build} scripts/install.sh\n"
        f"  with pip:     pip install --force-reinstall torch=={TORCH_VERSION} "
        f"--index-url https://download.pytorch.org/whl/{build}\n"
        f"  for an image: docker build --build-arg TORCH_BUILD={build} ..."
    )


def _make_unusable_gpu_error(cause: str, remedy: str) -> ClusterError:
    # torch's further lines, and its advice to update the driver, would hide the remedy.
    cause = re.split(r"\n| Please ", cause.strip())[0].rstrip(".")
    return ClusterError(
        f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use: {cause}.\n"
        f"{remedy}\nTo do without the GPU, pass --cpu."
    )
