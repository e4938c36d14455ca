"""These tests start runs by flags, torchrun, Slurm, a script and a notebook."""

import os
import sys

import pytest
import torch

from mtdist import ConfigError
from mtdist.cluster.placement import Placement, place_ranks
from mtdist.config.sections.cluster import Address, ClusterConfig
from tests.support.notebook import run_cells
from tests.support.processes import DEADLINE_SECONDS, MTDIST
from tests.support.runs import RECIPE, assert_same_state, finish, records

NODE0 = Address("node0", 1)
EXPLICIT = {"distributed_init_method": "tcp://node0:1", "distributed_world_size": 8}
LAUNCHED = {"MASTER_ADDR": "node0", "MASTER_PORT": "1", "WORLD_SIZE": "8", "RANK": "5"}
SLURM = {"SLURM_STEP_NODELIST": "node[0-3,7],big1", "SLURM_NNODES": "2", "SLURM_LOCALID": "0"}
TASK_A_NODE = SLURM | {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"}
TASK_A_GPU = SLURM | {"SLURM_NTASKS": "8", "SLURM_PROCID": "6", "SLURM_LOCALID": "2"}


@pytest.mark.parametrize(
    ("options", "variables", "gpus", "expected"),
    [
        ({}, {}, 0, Placement(1, range(1), 1)),
        ({}, {}, 4, Placement(4, range(4), 4)),
        ({"distributed_world_size": 3}, {}, 0, Placement(3, range(3), 3)),
        ({"distributed_world_size": 8}, {}, 1, Placement(1, range(1), 8)),
        ({"distributed_world_size": 128}, {}, 0, Placement(6, range(6), 128)),
        ({}, {"WORLD_SIZE": "2"}, 0, Placement(2, range(2), 2)),
        ({}, TASK_A_GPU, 1, Placement(1, range(1), 1)),
        (EXPLICIT, {}, 0, Placement(8, range(1), 8, NODE0)),
        (EXPLICIT, {}, 8, Placement(8, range(8), 8, NODE0)),
        (EXPLICIT | {"distributed_rank": 4}, {}, 4, Placement(8, range(4, 8), 8, NODE0)),
        (EXPLICIT | {"distributed_rank": 7}, {}, 4, Placement(8, range(7, 8), 8, NODE0)),
        (EXPLICIT | {"distributed_no_spawn": True}, {}, 4, Placement(8, range(1), 8, NODE0)),
        ({}, LAUNCHED | {"LOCAL_RANK": "1"}, 4, Placement(8, range(5, 6), 8, NODE0, 1)),
        ({"local_rank": 1}, LAUNCHED, 4, Placement(8, range(5, 6), 8, NODE0, 1)),
        ({"distributed_port": 1}, TASK_A_NODE, 4, Placement(8, range(4, 8), 8, NODE0)),
        ({"distributed_port": 1}, TASK_A_GPU, 4, Placement(8, range(6, 7), 8, NODE0, 2)),
    ],
)
def test_placement(monkeypatch, options, variables, gpus, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    assert place_ranks(ClusterConfig(**options), gpus) == expected


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"distributed_init_method": "tcp://a:1"}, {}, "needs --distributed-world-size"),
        (EXPLICIT | {"distributed_rank": 8}, {}, "ranks run from 0 to 7"),
        (EXPLICIT | {"distributed_rank": 7, "nprocs_per_node": 2}, {}, "no rank 8"),
        ({"distributed_rank": 1}, LAUNCHED, "--distributed-rank 1 contradicts RANK, which is 5"),
        ({"distributed_world_size": 2}, LAUNCHED, "contradicts WORLD_SIZE, which is 8"),
        ({}, LAUNCHED | {"RANK": "five"}, "RANK is 'five'"),
        ({"distributed_init_method": "env://"}, {"WORLD_SIZE": "2"}, "MASTER_ADDR"),
        ({}, {"WORLD_SIZE": "1000000000"}, "past the limit of 65,536"),
        (EXPLICIT | {"distributed_world_size": 9999, "nprocs_per_node": 9999}, {}, "set a limit"),
        ({"distributed_port": 1}, {}, "is for jobs that Slurm's srun starts"),
        ({"distributed_port": 1, "distributed_world_size": 3}, TASK_A_GPU, "Slurm's world size"),
    ],
)
def test_placements_that_cannot_be(monkeypatch, options, variables, message):
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(ConfigError, match=message):
        place_ranks(ClusterConfig(**options), gpus=0)


def test_flags_that_contradict_the_environment_stop_at_once(runs):
    assert "contradicts RANK" in runs.node(1, env={"RANK": "0"}).finish(2).stderr


def torchrun(runs, *options, save_dir):
    train = ("train", runs.data, "--config", RECIPE, "--save-dir", save_dir)
    train += ("--rendezvous-timeout", "1e9")  # the limit, which is more than `subprocess` takes
    launcher = (sys.executable, "-m", "torch.distributed.run", *options)
    return runs.processes.start(*launcher, *MTDIST[1:], *train)


@pytest.mark.slow
@pytest.mark.no_fork  # so that one test has torchrun start Python itself
def test_torchrun_on_one_node(runs, unbroken):
    options = ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", runs.port)
    result = torchrun(runs, *options, save_dir="run").finish()
    assert result.stdout.count("done training") == 1
    assert_same_state(runs.folder / "run", unbroken)


def test_torchrun_on_two_nodes(runs, unbroken):
    options = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", runs.port)
    node0, node1 = (torchrun(runs, *options, "--node-rank", n, save_dir=f"node{n}") for n in (0, 1))
    node0.finish()
    # After mtdist has ended, node0's torchrun may close its store while node1's still reads from
    # it. That one then logs a traceback of its own, and exits with 0.
    assert node1.popen.wait(DEADLINE_SECONDS) == 0, node1.output
    assert "Traceback" not in node1.output.partition("Error waiting on exit barrier")[0]
    assert_same_state(runs.folder / "node1", unbroken)


def test_slurms_variables(runs, unbroken):
    job = SLURM | {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_NTASKS": "2"}
    port = ("--distributed-port", runs.port)
    finish(
        [runs.alone(*port, save_dir=f"node{n}", env=job | {"SLURM_PROCID": str(n)}) for n in (0, 1)]
    )
    assert_same_state(runs.folder / "node1", unbroken)


def test_two_nodes_with_two_ranks_each(runs):
    flags = ("--max-update", 3, "--disable-validation")
    four = (*flags, "--distributed-world-size", 4, "--nprocs-per-node", 2)
    finish([runs.node(0, *four), runs.node(2, *four), runs.alone(*flags, "--update-freq", 4)])
    found, expected = (
        [[r["loss"], r["gnorm"]] for r in records(runs.folder / name, "train_inner")]
        for name in ("node2", "run")
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


def training_twice(runs):
    options = {"data": str(runs.data), "save_dir": str(runs.folder / "run")}
    config = (
        f"mtdist.load_config({str(RECIPE)!r}, distributed_world_size=2, max_update=n, **{options})"
    )
    return ["import mtdist", f"n = 8; mtdist.train({config})", f"n = 24; mtdist.train({config})"]


@pytest.mark.slow
def test_a_script_without_a_main_guard(runs, unbroken):
    (runs.folder / "script.py").write_text("\n".join(training_twice(runs)))
    runs.processes.start(sys.executable, "script.py").finish()
    assert_same_state(runs.folder / "run", unbroken)


@pytest.mark.slow
def test_a_jupyter_kernel_twice_in_a_row(runs, unbroken):
    shown = run_cells(training_twice(runs), runs.folder)
    assert "num_updates: 8 >= max_update" in shown[1], "each cell should show its own log"
    assert "num_updates: 24 >= max_update" in shown[2]
    assert_same_state(runs.folder / "run", unbroken)
