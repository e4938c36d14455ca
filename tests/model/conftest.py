import pytest

from tests.support.faults.gpu_path import compute_as_a_gpu, remove_kernels
from tests.support.nvidia import FakeMachine


@pytest.fixture(params=["kernels", "no compiler", "as a GPU"])
def every_path(request, monkeypatch):
    """Runs a test with the C++ kernels, without them, and on a GPU's padded sentences."""
    if request.param == "no compiler":
        remove_kernels(monkeypatch)
    elif request.param == "as a GPU":
        compute_as_a_gpu(monkeypatch)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with no sign of a GPU, until the test gives it some."""
    fake = FakeMachine(tmp_path)
    monkeypatch.setenv("PATH", str(fake.programs))
    monkeypatch.setattr("mtdist.model.cards._ROOT", tmp_path)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    return fake
