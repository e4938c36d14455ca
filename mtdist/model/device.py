"""Choosing the device, and knowing which number formats are fast on it."""

import os
import re
import shutil
import socket
import subprocess
import warnings
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import torch

from mtdist.config.common import DeviceChoice, Precision
from mtdist.errors import ClusterError, ConfigError

_NVIDIA_SMI_SECONDS = 60
_NVIDIA_DISPLAY_DEVICE = "pci:v000010DEd*bc03*"
# The words of torch's host allocator, the CUDA driver, cuBLAS, C++ and oneDNN.
_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|out of memory|ALLOC_FAILED|bad_alloc|could not \w+ a primitive$"
)

DTYPES: dict[Precision, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}


def pick_device(choice: DeviceChoice, local_rank: int = 0) -> torch.device:
    """A GPU that works, or the CPU if there is no GPU. Never the CPU in place of a broken GPU."""
    if choice.cpu:
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        if evidence := _signs_of_a_gpu():
            cause = str(complaints[0].message) if complaints else "torch finds no GPU"
            cause = cause if torch.version.cuda else "this torch was built without CUDA"
            raise _unusable(f"{cause}, but nvidia-smi says: {evidence}")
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
    except RuntimeError as error:  # such as a card that this torch has no kernels for
        raise _unusable(str(error).splitlines()[0]) from None
    # cuDNN's attention builds a plan for each new shape, and nearly every batch has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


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


def is_out_of_memory(error: Exception) -> bool:
    is_named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_named or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def _signs_of_a_gpu() -> str | None:
    """nvidia-smi's word that a GPU is there, unless the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    try:
        command = ["nvidia-smi", "--list-gpus"]
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=_NVIDIA_SMI_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"nothing, for {_NVIDIA_SMI_SECONDS} s"
    answer = (result.stdout + result.stderr).strip().partition("\n")[0]
    # Machine images carry nvidia-smi whether or not there is a card for its driver to find.
    lacks_driver = "communicate with the NVIDIA driver" in answer and _has_nvidia_card()
    return answer if answer.startswith("GPU ") or "mismatch" in answer or lacks_driver else None


def _has_nvidia_card() -> bool:
    with suppress(OSError):
        devices = Path("/sys/bus/pci/devices").glob("*/modalias")
        return any(fnmatch(device.read_text(), _NVIDIA_DISPLAY_DEVICE) for device in devices)
    return False


def _unusable(cause: str) -> ClusterError:
    return ClusterError(
        f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use: {cause}\n"
        "Install a driver and a torch that suit the card, or pass --cpu."
    )
