"""These tests make nodes die, freeze, leave and come back during a run."""

import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.hosts import require_namespaces
from tests.support.processes import DEADLINE_SECONDS, MTDIST, expecting_death_of, wait_until
from tests.support.requirements import slow
from tests.support.runs import (
    RECIPE,
    assert_close_state,
    assert_same_state,
    finish,
    inject,
    last_checkpoint,
    records,
    without_torch,
)

ELASTIC = ("--min-world-size", 1)


def starts(runs, node="node0"):
    return [(r["world_size"], r["num_updates"]) for r in records(runs.folder / node, "start")]


def release_hold(runs):
    """Let every worker go on that the fault "hold" has stopped."""
    (runs.folder / "go-on").touch()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.slow
def test_a_frozen_node_is_named_and_waited_for(runs, unbroken, victim):
    nodes = runs.pair("--peer-timeout", 5, env=(inject(step="hold", at_updates=[12]), None))
    nodes[0].wait_for("holding")
    frozen = [psutil.Process(nodes[victim].popen.pid), *nodes[victim].children()]
    for process in frozen:
        process.suspend()
    release_hold(runs)
    nodes[1 - victim].wait_for(rf"(?s)lost .*\(silent for 5 s\).*waiting for rank {victim}")
    for process in frozen:
        process.resume()
    finish(nodes)
    assert_same_state(runs.folder / f"node{victim}", unbroken)


def test_node0_goes_on_alone_and_takes_its_peer_back(runs, unbroken):
    nodes = runs.pair(
        *ELASTIC,
        env=(
            inject(step="await regroup", at_updates=[18, 19]),
            inject(step="hang", at_updates=[12]),
        ),
    )
    nodes[1].wait_for("hanging")
    nodes[1].kill()
    nodes[0].wait_for("(?s)going on without rank 1.*awaiting a regroup")

    broken = {"PYTHONPATH": str(runs.folder / "broken")}
    (runs.folder / "broken").mkdir()
    (runs.folder / "broken" / "torch.py").write_text("raise SystemExit('no torch today')")
    assert "no torch today" in runs.node(1, *ELASTIC, env=broken).finish(1).stderr

    shutil.copytree(unbroken, runs.folder / "other", symlinks=True)
    assert "different runs" in runs.node(1, *ELASTIC, save_dir="other").finish(3).stderr

    finish([nodes[0], runs.node(1, *ELASTIC)])
    assert starts(runs) == [(2, 0), (1, 8), (1, 19), (2, 20)]
    assert_same_state(runs.folder / "node1", unbroken)


@pytest.mark.slow
def test_the_ranks_that_remain_close_the_gap(runs):
    flags = ("--distributed-world-size", 3, "--min-world-size", 2, "--max-update", 8)
    hanging = inject(step="hang", at_updates=[6])
    nodes = [runs.node(rank, *flags, env=hanging if rank == 1 else None) for rank in range(3)]
    nodes[1].wait_for("hanging")
    nodes[1].kill()
    finish([nodes[0], nodes[2], runs.alone("--update-freq", 3, "--max-update", 8)])
    assert "rank 1 of 2" in nodes[2].stdout
    assert_close_state(runs.folder / "node2", runs.folder / "run")


def test_at_the_start_all_are_waited_for_until_the_timeout(runs):
    log = runs.node(0, *ELASTIC, "--rendezvous-timeout", 2, "--max-update", 1).finish().stdout
    assert log.index("waiting for rank 1") < log.index("going on without rank 1")


def test_a_node_that_is_told_to_stop_leaves_alone_and_loses_nothing(runs, unbroken):
    node0, node1 = runs.pair(*ELASTIC, env=(None, inject(step="sigterm", at_updates=[10])))
    assert "The other nodes go on" in node1.finish(143).stderr
    assert "rank 1 has left the run" in node0.finish().stdout
    assert starts(runs) == [(2, 0), (1, 11)]
    assert_same_state(runs.folder / "node0", unbroken)


@pytest.mark.parametrize(("flags", "exit_code"), [((), 143), (ELASTIC, 0)])
def test_a_node_that_is_stopped_while_it_connects_is_not_waited_for(runs, flags, exit_code):
    pausing = inject(pause={"mtdist.cluster.worker.backend._init_process_group": 600})
    node0, node1 = runs.pair(*flags, "--max-update", 1, env=(None, pausing))
    node1.wait_for("pausing")
    node1.popen.terminate()
    node1.finish(143)
    assert "SIGTERM. The signal went to rank 1" in node0.finish(exit_code).output


@pytest.mark.parametrize("rank", [0, 1])
def test_a_stop_holds_even_if_the_worker_dies_before_it_has_saved(runs, rank):
    hanging = without_torch("hang")
    nodes = runs.pair(env=(hanging, hanging))
    nodes[rank].wait_for("hanging")
    nodes[rank].popen.terminate()
    nodes[rank].wait_for("stopping after this update")
    nodes[rank].children()[0].kill()
    assert all(f"The signal went to rank {rank}" in node.stderr for node in finish(nodes, 143))


def test_node0_cannot_leave_alone(runs):
    nodes = finish(runs.pair(*ELASTIC, env=(inject(step="sigterm", at_updates=[2]), None)), 143)
    assert f"The signal went to rank 0, on {socket.gethostname()}." in nodes[1].stderr
    assert last_checkpoint(runs.folder / "node1").training.train_state["num_updates"] == 3


@pytest.mark.parametrize(("prefix", "exit_code"), [((), 129), (("nohup",), 0)])
def test_a_closed_terminal_saves_and_stops_unless_under_nohup(runs, prefix, exit_code):
    peer = runs.node(0, env=inject(step="hold", at_updates=[3]))
    screen, terminal = pty.openpty()
    train = (*MTDIST, "train", runs.data, "--config", RECIPE, *runs.rendezvous(1))
    with subprocess.Popen(
        ["setsid", "--ctty", *prefix, *map(str, train)],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        cwd=runs.folder,
    ) as node:
        try:
            peer.wait_for("holding")
            os.close(terminal)
            os.close(screen)
            release_hold(runs)
            assert node.wait(DEADLINE_SECONDS) == exit_code
        finally:
            node.kill()
    assert ("The signal went to rank 1" in peer.finish(exit_code).stderr) == bool(exit_code)
    saved = last_checkpoint(runs.folder / "checkpoints").training.train_state["num_updates"]
    assert saved == records(runs.folder / "node0", "train_inner")[-1]["num_updates"]
    assert (saved == 24) == bool(prefix)


def start_and_press_ctrl_z(runs, *flags):
    # As a shell starts it: outside a job's own process group, the kernel may ignore Ctrl-Z.
    as_a_job = "import os, sys; os.setpgid(0, 0); os.execv(sys.argv[1], sys.argv[1:])"
    node = runs.processes.start(
        *(sys.executable, "-c", as_a_job, *MTDIST, "train", runs.data, "--config", RECIPE, *flags),
        env=inject(step="hold", at_updates=[3]),
    )
    node.wait_for("holding")
    supervisor, (worker,) = psutil.Process(node.popen.pid), node.children()
    supervisor.send_signal(signal.SIGTSTP)
    wait_until(
        lambda: supervisor.status() == worker.status() == psutil.STATUS_STOPPED, lambda: node.output
    )
    return node, worker


@pytest.mark.slow
def test_ctrl_z_pauses_the_worker_too_and_for_longer_than_its_deadline(runs):
    node, _ = start_and_press_ctrl_z(runs, "--distributed-timeout", 5, "--max-update", 5)
    time.sleep(13)
    node.popen.send_signal(signal.SIGCONT)
    release_hold(runs)
    node.finish()
    assert starts(runs, "checkpoints") == [(1, 0)]


def test_a_paused_worker_dies_with_its_supervisor(runs):
    node, worker = start_and_press_ctrl_z(runs)
    with expecting_death_of(worker):
        node.popen.kill()


@pytest.mark.parametrize(("number", "is_saved"), [(signal.SIGHUP, True), (signal.SIGTERM, False)])
def test_a_second_signal_stops_at_once_unless_it_is_a_hangup(runs, number, is_saved):
    node = runs.alone(env=inject(step="hold", at_updates=[3]))
    node.wait_for("holding")
    node.popen.send_signal(number)
    node.wait_for("stopping after this update")
    time.sleep(1)  # any sooner, the second signal counts as a duplicate of the first
    node.popen.send_signal(number)
    if is_saved:
        release_hold(runs)
    assert ("The same command resumes" in node.finish(128 + number).stderr) == is_saved


def test_a_job_that_waits_for_a_node_still_holds_its_folder(runs):
    runs.node(0, env=without_torch()).wait_for("waiting for rank 1")
    assert "Another job is saving to node0" in runs.alone(save_dir="node0").finish(3).stderr


def test_all_stop_at_one_update_when_the_time_is_up(runs):
    flags = ("--max-update", 0, "--stop-time-hours", 2 / 3600)
    assert all("stop_time_hours" in node.stdout for node in finish(runs.pair(*flags)))
    assert_same_state(runs.folder / "node0", runs.folder / "node1")
    assert last_checkpoint(runs.folder / "node0").training.train_state["seconds"] > 2
    assert "begin training" not in runs.alone(*flags, save_dir="node1").finish().stdout


@pytest.mark.slow
def test_work_on_one_rank_may_outlast_the_peer_timeout(runs, unbroken):
    functions = (
        "training.validation.validator.Validator.validate",
        "checkpoint.folder.write_checkpoint",
    )
    pauses = inject(pause={f"mtdist.{name}": 6 for name in functions})
    nodes = finish(runs.pair("--peer-timeout", 5, env=(None, pauses)))
    assert nodes[1].stdout.count("pausing") == 2
    assert starts(runs) == [(2, 0)]
    assert_same_state(runs.folder / "node1", unbroken)


@pytest.mark.parametrize("victim", [1, 0])
def test_a_checkpoint_is_written_to_its_end_when_the_peer_dies(runs, victim):
    env = [inject(save="hold", at_updates=[8])] * 2
    env[victim] = inject(step="hang", at_updates=[8])
    nodes = runs.pair(env=env)
    survivor = nodes[1 - victim]
    survivor.wait_for("holding the save")
    nodes[victim].kill()
    time.sleep(3)  # a worker that is not writing has one second
    release_hold(runs)
    survivor.wait_for(f"(?s)lost.*waiting for rank {victim}")
    saved = last_checkpoint(runs.folder / f"node{1 - victim}")
    assert saved.training.train_state["num_updates"] == 8


@pytest.mark.parametrize(
    ("rank", "flag", "exit_code"),
    [(1, "--cpu=false", 4), (0, "--cpu=false", 4), slow(1, "--cpu", 0)],
)
def test_a_rank_that_had_a_gpu_comes_back_without_only_if_told_to(runs, rank, flag, exit_code):
    gpu = {"tests.support.faults.install.claim_a_gpu": {}}
    survivor = runs.node(1 - rank)
    victim = runs.node(rank, env=inject(step="hang", at_updates=[1], patches=gpu))
    victim.wait_for("hanging")
    victim.kill()
    victim = runs.node(rank, flag, env={"CUDA_VISIBLE_DEVICES": ""})
    for node in finish([survivor, victim], exit_code):
        assert bool(re.search(rf"rank {rank}: \S+ had a GPU", node.stderr)) == bool(exit_code)


def test_host_memory_is_named_only_when_the_kernel_has_killed_for_it(runs):
    require_namespaces()
    (counters := runs.folder / "vmstat").write_text("oom_kill 7\n")
    script = 'mount --bind vmstat /proc/vmstat && exec "$@"'
    train = (*MTDIST, "train", runs.data, "--config", RECIPE, "--max-restarts", 1)
    hanging = without_torch("hang")
    node = runs.processes.start("unshare", "-rm", "sh", "-c", script, "sh", *train, env=hanging)
    for kills, pattern in ((7, "hanging"), (8, "(?s)hanging.*hanging")):
        node.wait_for(pattern)
        counters.write_text(f"oom_kill {kills}\n")
        node.children()[0].kill()
    assert "the kernel ran out of host memory" in node.finish(4).stderr
    assert "signal 9" in node.stdout
    assert "host memory" not in node.stdout


def test_a_worker_that_cannot_be_killed_is_waited_for_briefly_and_the_peer_is_told(runs):
    # SIGKILL has no effect, as on a process that is stuck in a driver.
    program = (
        "import mtdist.cluster.supervisor.worker_process as w; w._KILL_SECONDS = 1\n"
        "w.WorkerProcess.send_signal = lambda *_: None; import mtdist.__main__"
    )
    train = (sys.executable, "-c", program, "train", runs.data, "--config", RECIPE)
    node1 = runs.processes.start(*train, *runs.rendezvous(1), env=without_torch("hang"))
    node0 = runs.node(0, env=without_torch("hang"))
    node0.wait_for("hanging")
    node1.wait_for("hanging")
    (stuck,) = node1.children()
    with expecting_death_of(stuck):
        stuck.send_signal(signal.SIGSTOP)
        node0.children()[0].kill()
        assert all("cannot be killed" in node.stderr for node in finish([node0, node1], 4))
