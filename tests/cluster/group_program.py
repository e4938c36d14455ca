"""This program is one rank of test_group.py. It uses a real gloo group, and prints results."""

import itertools
import json
import sys
from datetime import timedelta
from typing import get_args
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from mtdist import ClusterError
from mtdist.cluster.worker.bandwidth import Case, Repeats, measure
from mtdist.cluster.worker.group import TorchGroup
from mtdist.config.sections.cluster import Collective, DataType, Reduction

rank, cpu = int(sys.argv[1]), torch.device("cpu")
store = dist.FileStore("store", 3)
dist.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=timedelta(minutes=2))
group, rounds, real_all_gather = TorchGroup(cpu), [], dist.all_gather
dist.all_gather = lambda *arguments: (rounds.append(1), real_all_gather(*arguments))


def gather(value):
    rounds.clear()
    return {"values": group.all_gather_list(value), "rounds": len(rounds)}


class Reads(TorchFunctionMode):
    """This mode counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        is_blocking_copy = name == "to" and not kwargs.get("non_blocking")
        self.count += is_blocking_copy or name in ("cpu", "item", "tolist")
        return function(*args, **kwargs)


def gather_with_numbers(value):
    with Reads() as reads:
        numbers = torch.tensor([rank / 3, float("inf")], dtype=torch.float64)
        return {"values": group.all_gather_with_numbers(value, numbers), "waits": reads.count}


results = {
    "with numbers": [gather_with_numbers("x" * size * rank) for size in (1, 2000)],
    "small": gather({"sample_size": 10 * rank, "loss": [0.1, float("inf"), None][rank]}),
    "uneven": gather(["tiny", "ü" * 2**20, ""][rank]),
    "around the slot": [gather("x" * (size + rank))["values"] for size in range(1000, 1012)],
    "wrong": {},
}
once = Repeats(warm_up=0, timed=1, checked=1)
for name, datatype, op in itertools.product(*map(get_args, (Collective, DataType, Reduction))):
    case = Case(name, 1000, 3, datatype, op, root=1)
    if op == "sum" or (case.reduces and (op != "avg" or case.dtype.is_floating_point)):
        for in_place in (False, True):
            wrong = measure(case, once, group, cpu, in_place=in_place).wrong
            results["wrong"][f"{case} {in_place}"] = wrong

group.all_gather = group.reduce_scatter = group.broadcast = lambda *_: None
group.start_all_reduce = lambda *_: lambda: None
results["wrong when idle"] = {
    name: measure(Case(name, 1000, 3), once, group, cpu).wrong for name in get_args(Collective)
}
with mock.patch("mtdist.cluster.worker.group._MAX_PAYLOAD_BYTES", 5000):
    try:
        group.all_gather_list("x" * 5000 * rank)
    except ClusterError as error:
        results["absurd"] = str(error)
group._sequence_number += rank == 2
try:
    group.barrier()
except ClusterError as error:
    results["out of step"] = str(error)
print(json.dumps(results), flush=True)
dist.barrier()
dist.destroy_process_group()
