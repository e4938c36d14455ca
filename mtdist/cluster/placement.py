"""How many ranks there are, and which of them this node runs."""

import importlib.metadata
import subprocess
import sys
from dataclasses import dataclass

from mtdist.config.cluster import ClusterConfig
from mtdist.errors import ClusterError

_COUNT_SECONDS = 300


@dataclass(frozen=True)
class Placement:
    world_size: int
    local_ranks: range
    nominal_world_size: int
    """The world size as typed, or its default. It sets the size of an update."""

    @property
    def has_remote_ranks(self) -> bool:
        return len(self.local_ranks) < self.world_size


def place_ranks(config: ClusterConfig, gpus: int) -> Placement:
    nominal = config.distributed_world_size or max(gpus, 1)
    if config.rendezvous is None:
        world_size = min(nominal, gpus or nominal)
        return Placement(world_size, range(world_size), nominal)
    first = config.distributed_rank
    count = config.nprocs_per_node or min(max(gpus, 1), nominal - first)
    return Placement(nominal, range(first, first + count), nominal)


def count_gpus() -> int:
    """Asked of another process, because a supervisor must never touch CUDA."""
    if importlib.metadata.version("torch").endswith("+cpu"):
        return 0
    program = "import torch; print(torch.cuda.is_available() and torch.cuda.device_count() or 0)"
    command = [sys.executable, "-P", "-c", program]
    try:
        result = subprocess.run(command, capture_output=True, timeout=_COUNT_SECONDS, check=True)
    except subprocess.SubprocessError as error:
        last_line = (getattr(error, "stderr", None) or b"no answer").splitlines()[-1].decode()
        raise ClusterError(
            f"torch cannot count this node's GPUs ({last_line}). Check nvidia-smi, or pass --cpu."
        ) from None
    return int(result.stdout.split()[-1])
