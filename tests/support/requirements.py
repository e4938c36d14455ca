"""This module says when a test runs: in which tier, and on which machines."""

import os
from pathlib import Path

import pytest

_CPU_INFO = Path("/proc/cpuinfo")
# The CPU is asked, and not the kernels, so that a build that lacks one fails.
CPU_FLAGS = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else []
needs_int8 = pytest.mark.skipif("avx512_vnni" not in CPU_FLAGS, reason="int8 needs AVX-512 VNNI")
needs_avx512 = pytest.mark.skipif("avx512f" not in CPU_FLAGS, reason="this kernel needs AVX-512")


def slow(*values, id=None):
    """Return a case for `parametrize` that runs only with --all."""
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


def unavailable(reason):
    """Skip a test that this machine cannot run. In CI, nothing may be missing."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
