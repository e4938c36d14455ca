"""One rank of test_group.py: uses a real gloo group, and prints what came of it."""

import json
import sys
from dataclasses import asdict
from datetime import timedelta

import torch
import torch.distributed as dist

from mtdist import ClusterError
from mtdist.cluster.bandwidth import measure_all_reduce
from mtdist.cluster.group import TorchGroup

rank, cpu = int(sys.argv[1]), torch.device("cpu")
store = dist.FileStore("store", 3)
dist.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=timedelta(minutes=2))
group, rounds, real_all_gather = TorchGroup(cpu), [], dist.all_gather
dist.all_gather = lambda *arguments: (rounds.append(1), real_all_gather(*arguments))


def gather(value):
    rounds.clear()
    return {"values": group.all_gather_list(value), "rounds": len(rounds)}


results = {
    "small": gather({"sample_size": 10 * rank, "loss": [0.1, float("inf"), None][rank]}),
    "uneven": gather(["tiny", "ü" * 2**20, ""][rank]),
    "around the slot": [gather("x" * (size + rank))["values"] for size in range(1000, 1012)],
    "measurement": asdict(measure_all_reduce(group, cpu, 4096, iterations=2)),
}
group._gathers += rank == 2
try:
    group.barrier()
except ClusterError as error:
    results["out of step"] = str(error)
print(json.dumps(results), flush=True)
dist.barrier()
dist.destroy_process_group()
