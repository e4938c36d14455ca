"""Trains in every combination of the four memory and speed options, in one pair of workers.

Run with flags, it is `mtdist train`; run by a supervisor, it is that command's worker.
"""

import itertools
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

OPTIONS = {
    "ddp_backend": ("pytorch_ddp", "fully_sharded"),
    "checkpoint_activations": (False, True),
    "cpu_offload": (False, True),
    "compile": (False, True),
}
PAIRWISE_VARIABLE = "MTDIST_TEST_PAIRWISE"


def list_combinations(is_pairwise):
    """Return all 16, or five in which any two options still meet in each of their four ways."""
    return [
        {name: OPTIONS[name][on] for name, on in zip(OPTIONS, switches, strict=True)}
        for switches in itertools.product((0, 1), repeat=len(OPTIONS))
        if not is_pairwise or sum(switches) in (1, len(OPTIONS))
    ]


def folder_name(combination):
    return (
        "+".join(name for name, values in OPTIONS.items() if combination[name] == values[1])
        or "plain"
    )


def work():
    import torch
    from torch._dynamo.utils import counters

    from mtdist.cluster.worker.backend import connect
    from mtdist.cluster.worker.supervisor_link import supervised
    from mtdist.config.commands.train import TrainConfig
    from mtdist.config.options import build
    from mtdist.training.build import build_trainer
    from mtdist.training.data import TrainingData

    with supervised() as supervisor:
        options, device, compiled = supervisor.assignment.options, torch.device("cpu"), {}
        connection = connect(supervisor, build(TrainConfig, options).cluster, device)
        for combination in list_combinations(bool(os.environ[PAIRWISE_VARIABLE])):
            # Compiled dropout draws masks of its own.
            dropouts = dict.fromkeys(["dropout", "attention_dropout", "activation_dropout"], 0)
            own = {
                "save_dir": folder_name(combination),
                **combination,
                **(dropouts if combination["compile"] else {}),
            }
            counters.clear()
            data = TrainingData(build(TrainConfig, options | own))
            with build_trainer(data, device, connection, supervisor) as run:
                run.train()
            graphs, breaks = counters["stats"]["unique_graphs"], list(counters["graph_break"])
            compiled[folder_name(combination)] = {"graphs": graphs, "breaks": breaks}
        Path(f"compiled{connection.group.rank}.json").write_text(json.dumps(compiled))


def launch():
    import mtdist.training.commands.train as training
    from mtdist.cli.train import run

    real_launch = training.launch
    training.launch = lambda job: real_launch(replace(job, worker_module=__spec__.name))
    run(sys.argv[1:])


if __name__ == "__main__":
    work() if sys.argv[1].isdecimal() else launch()
