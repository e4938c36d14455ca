"""This module builds the C++ kernels in csrc/ for this CPU, and calls them.

The kernels need none of torch's headers, so a build takes seconds and suits any version of torch.
"""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from mtdist.config.sections.corpora import CacheConfig

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).with_name("csrc")
_FLAGS = ("-std=gnu++17", "-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-fPIC", "-shared")
_DTYPES = (torch.float32, torch.bfloat16)
_BUILD_SECONDS = 300


class Columns(ctypes.Structure):
    """This argument passes a matrix whose rows need not be next to each other."""

    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64))

    def __init__(self, matrix: Tensor, first_column: int = 0) -> None:
        assert matrix.stride(1) == 1
        super().__init__(matrix.data_ptr() + first_column * matrix.itemsize, matrix.stride(0))
        self._matrix = matrix  # so that it outlives the call


Argument = Tensor | list[Tensor] | ctypes.Structure | float | int | None


def is_eager_cpu(x: Tensor) -> bool:
    """Tell whether `x` is on the CPU outside torch.compile, which writes its own kernels."""
    return x.is_cpu and not torch.compiler.is_compiling()


def has_kernels(x: Tensor) -> bool:
    """Tell whether the C++ kernels can compute on `x`."""
    return is_eager_cpu(x) and x.dtype in _DTYPES and _load_library(x.dtype) is not None


def has_kernel(name: str, dtype: torch.dtype) -> bool:
    """Tell whether a kernel that needs certain instructions was built for this CPU."""
    return dtype in _DTYPES and hasattr(_load_library(dtype), name)


def call_kernel(name: str, dtype: torch.dtype, *arguments: Argument) -> None:
    """Call a kernel, which takes tensors as pointers and numbers in 64 bits."""
    library = _load_library(dtype)
    assert library is not None
    library.omp_set_num_threads(torch.get_num_threads())  # torch may have an OpenMP of its own
    getattr(library, name)(*map(_convert_argument, arguments))


def draw_seed() -> int:
    """Draw a kernel's seed from the default generator, which checkpointing replays."""
    return int(torch.randint(2**63 - 1, ()))


def _convert_argument(argument: Argument) -> object:
    match argument:
        case int():
            return ctypes.c_int64(argument)
        case float():
            return ctypes.c_double(argument)
        case Tensor():
            assert argument.is_contiguous()
            return ctypes.c_void_p(argument.data_ptr())
        case list():
            assert all(tensor.is_contiguous() for tensor in argument)
            return (ctypes.c_void_p * len(argument))(*(tensor.data_ptr() for tensor in argument))
    return argument


@cache
def _load_library(dtype: torch.dtype) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(_build_library(dtype)))
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        cause = error.stderr if isinstance(error, subprocess.CalledProcessError) else ""
        logger.warning(
            "Going on without mtdist's faster CPU kernels, which need g++ and a folder to write in "
            "(XDG_CACHE_HOME, or ~/.cache): %s",
            (cause or str(error)).strip().partition("\n")[0],
        )
        return None


def _build_library(dtype: torch.dtype) -> Path:
    """Return the path of the library, and build it first unless it is in the cache."""
    command = ["g++", *_FLAGS, f"-DIS_BFLOAT16={int(dtype == torch.bfloat16)}"]
    # The macros name the compiler and this CPU's instructions. Unlike nodes may share a home.
    macros = sorted(_run_compiler(*command, "-E", "-dM", "-xc++", os.devnull).splitlines())
    texts = [source.read_bytes() for source in sorted(_SOURCES.iterdir())]
    folder = CacheConfig().folder / "kernels" / _hash(repr((command, macros, texts)).encode())
    for path in folder.glob("*.so"):
        if path.stem == _hash(path.read_bytes()):  # loading a damaged library would crash
            return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, "kernels.so")
        # As one unit, the sources take half the time, since the headers are read only once.
        sources = (f"--include={source}" for source in sorted(_SOURCES.glob("*.cpp")))
        _run_compiler(*command, *sources, "-xc++", os.devnull, "-o", built)
        return built.replace(folder / f"{_hash(built.read_bytes())}.so")


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _run_compiler(*command: str | Path) -> str:
    return subprocess.run(
        command, capture_output=True, check=True, errors="replace", timeout=_BUILD_SECONDS
    ).stdout
