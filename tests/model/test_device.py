import sys

import pytest
import torch

from mtdist.config.common import DeviceConfig
from mtdist.errors import ClusterError, ConfigError
from mtdist.model.device import fast_precisions, pick_device


def test_a_cpu_without_bf16_instructions_gets_fp32(processes):
    program = (
        "import torch; from mtdist.model.device import fast_precisions;"
        "print(fast_precisions(torch.device('cpu')))"
    )
    result = processes.start(sys.executable, "-c", program, env={"ATEN_CPU_CAPABILITY": "default"})
    assert result.finish().stdout == "['fp32']\n"


@pytest.mark.parametrize(("has_bf16", "best"), [(True, "bf16"), (False, "fp32")])
def test_avx512_alone_is_not_enough_for_bf16(monkeypatch, has_bf16, best):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert fast_precisions(torch.device("cpu"))[0] == best


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)


@pytest.mark.usefixtures("two_gpus")
def test_each_local_rank_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert [pick_device(DeviceConfig(), rank).index for rank in (0, 1)] == [0, 1]
    assert pick_device(DeviceConfig(device_id=1)) == torch.device("cuda", 1)
    assert pick_device(DeviceConfig(cpu=True)) == torch.device("cpu")
    with pytest.raises(ConfigError, match="no GPU 2: this node has 2"):
        pick_device(DeviceConfig(device_id=2))


@pytest.mark.usefixtures("two_gpus")
def test_a_card_that_runs_no_kernel_is_refused(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nMore advice.")

    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(ClusterError, match=r"cannot use: CUDA error: no kernel image.*\n.*--cpu"):
        pick_device(DeviceConfig())
