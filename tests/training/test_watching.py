"""These tests cover the live display, the status file, and the statistics behind them."""

import json
import re
import signal
from types import SimpleNamespace

import pytest
from rich.console import Console

from mtdist.cluster.worker.backend import Connection
from mtdist.cluster.worker.group import Group
from mtdist.config.options import build
from mtdist.config.sections.optimization import OptimizationConfig
from mtdist.training.parallel.timing import RankTiming, RankTimings
from mtdist.training.reports.monitor import Monitor
from mtdist.training.reports.status import RankTime, Status
from mtdist.training.reports.status_panel import render_panel
from mtdist.training.train_state import StepStats, TrainState
from tests.support.processes import MTDIST, wait_until
from tests.support.runs import RECIPE, inject, last_checkpoint
from tests.support.terminal import Terminal


def status_after(updates, link_seconds=0, **limits):
    """Return the status after updates of a second and a tenth of an epoch. Rank 1 is slower."""
    group = Group()
    group.all_gather_list = lambda host: ["a", "b"]
    state, supervisor = TrainState(None), SimpleNamespace()
    timings = RankTimings(2, may_suggest_balance=False)
    config = build(OptimizationConfig, limits)
    monitor = Monitor(config, state, timings, Connection(group, {}, {}), "cpu", supervisor)
    for done in range(1, updates + 1):
        state.num_updates, state.seconds, state.epoch_fraction = done, 60 + done, done / 10
        timings.record([RankTiming(9, 0.4, 0.5), RankTiming(9, 0.7, 0.2)])
        monitor.record_update(StepStats(loss=100, tokens=50, sentences=1, seconds=1))
    monitor.note_link_time(link_seconds)
    return supervisor.get_status()


def test_each_ranks_time_is_split_into_compute_link_and_waiting():
    def shares(status):
        return [rank[part] for rank in status["ranks"] for part in ("compute", "link", "waiting")]

    assert shares(status_after(4)) == pytest.approx([0.5, 0.2, 0.3, 0.8, 0.2, 0])
    with_outer_step = status_after(4, link_seconds=4)
    assert shares(with_outer_step) == pytest.approx([0.25, 0.6, 0.15, 0.4, 0.6, 0])
    assert with_outer_step["tokens_per_second"] == 25


@pytest.mark.parametrize(
    ("limits", "share", "seconds"),
    [
        ({"max_epoch": 2}, 0.2, 16),
        ({"max_epoch": 2, "max_update": 5}, 0.8, 1),
        ({"max_epoch": 200, "stop_time_hours": 0.1}, 64 / 360, 296),
        ({"max_epoch": 1, "stop_time_hours": 0.025}, 64 / 90, 6),
        ({}, 0.4, 6),
    ],
)
def test_the_time_left_follows_the_nearest_limit(limits, share, seconds):
    status = status_after(4, **limits)
    assert (status["share_done"], status["seconds_left"]) == pytest.approx((share, seconds))
    assert status["is_open_ended"] == (not limits)
    assert status_after(0, **limits)["seconds_left"] is None


def test_a_large_runs_panel_loses_no_figure_in_80_columns():
    ranks = [RankTime(n, "[gpu]-node.cluster.example.org", 0.615, 0.25, 0.135) for n in (0, 12)]
    device, link = "cuda:0 (NVIDIA GeForce RTX 4090) in bf16", "NCCL over plain sockets on enp5s0f1"
    status = Status("training", device, link, 123, 1234567, 0.5, 100 * 3600, True, 3.25, 1234567)
    status.best, status.ranks = {"nll_loss": 2.5, "bleu": 28.456}, ranks
    status.latest = {"dev": 2.5, "dev/en-de": 2.25, "[dev]": 3}
    console = Console(width=80, record=True)
    console.print(render_panel(status))
    text = console.export_text()
    wanted = ["update 1,234,567", "50% of the epoch  100 h 00 min left", "1,234,567 tokens/s"]
    wanted += ["best BLEU 28.46", device, link, "12 [gpu]-node"]
    wanted += ["latest nll_loss: dev 2.50,  dev/en-de 2.25,  [dev] 3.00"]
    assert [phrase for phrase in wanted if phrase not in text] == []
    assert len(re.findall(r"█{15}▒{6}░{3} +62% +25% +14%", text)) == 2


def test_a_terminal_shows_the_run_through_a_restart_and_may_close(runs):
    flags = ("--max-update", 10**6, "--log-interval", 50)
    command = (*MTDIST, "train", runs.data, "--config", RECIPE, *runs.rendezvous(0), *flags)
    terminal = Terminal(runs.processes, *command, "--save-dir", "node0")
    peer = runs.node(1, *flags, "--status-file", "status.json", env=inject(seconds_per_pass=0.1))
    screen = terminal.wait_for("best BLEU", "tokens/s", " left", "gloo on lo, ", "waiting", "╯")
    waits = [int(share) for share in re.findall(r"│ \d .* (\d+)% +│", screen)]
    assert waits[0] > waits[1], screen
    assert b"| INFO | valid | epoch 001" in terminal.written

    status = runs.folder / "status.json"
    wait_until(lambda: terminal.screen() and status.exists(), terminal.screen)
    assert json.loads(status.read_text())["connection"].startswith("gloo on lo")
    peer.children()[0].kill()
    terminal.wait_for("mtdist: waiting for a restart")
    terminal.wait_for("mtdist: training")

    terminal.close()
    terminal.process.popen.send_signal(signal.SIGHUP)
    terminal.process.finish(129)
    assert "\x1b" not in peer.finish(129).output
    stopped_at = int(re.search(r"after update (\d+)", peer.stderr)[1])
    assert last_checkpoint(runs.folder / "node0").training.train_state["num_updates"] == stopped_at
