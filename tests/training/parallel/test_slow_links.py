"""These tests cover gradient compression, local updates and balancing between unequal nodes."""

import re

import pytest
import torch

from mtdist import ConfigError, load_config
from mtdist.cluster.worker.group import Group
from mtdist.config.sections.parallel import LinkConfig
from mtdist.training.due_actions import find_due_actions
from mtdist.training.optim.outer import OuterOptimizer
from mtdist.training.parallel.compression import start_sum
from mtdist.training.parallel.parameters import FlatParameters
from mtdist.training.parallel.timing import RankTiming, RankTimings
from mtdist.training.reports.link_cost import LinkCost
from mtdist.training.train_state import TrainState
from tests.support.models import CPU, LinearModel
from tests.support.requirements import slow
from tests.support.runs import (
    assert_close_state,
    assert_same_losses,
    assert_same_state,
    finish,
    inject,
    last_checkpoint,
    records,
)


class IdenticalRanks(Group):
    """This group acts as if a second rank held just the same values as this one."""

    world_size, sent_bytes = 2, 0

    def start_all_reduce(self, tensor):
        self.sent_bytes += tensor.nbytes
        return lambda: tensor.mul_(2)

    def start_all_gather(self, whole, share):
        self.sent_bytes += share.nbytes
        return lambda: whole.copy_(share.repeat(2))


@pytest.mark.parametrize(
    ("compression", "share", "levels"), [("bf16", 0.5, 127), ("int8", 0.27, 127), ("int4", 0.14, 7)]
)
def test_compression_keeps_small_rows_beside_large_ones_and_shows_an_overflow(
    compression, share, levels
):
    torch.manual_seed(0)
    rows = torch.randn(40, 128) * torch.logspace(-20, 3, 40)[:, None]
    rows[5] = 0
    vector, group = torch.cat([rows.flatten(), torch.ones(3)]), IdenticalRanks()
    start_sum(vector, group, compression)()
    errors = (vector[:-3].view(40, 128) - 2 * rows).abs().amax(1)
    assert (errors <= 1.001 * rows.abs().amax(1) / levels).all()
    assert vector[-3:].tolist() == pytest.approx([2, 2, 2])
    assert group.sent_bytes <= share * vector.nbytes
    for bad in (torch.inf, torch.nan):
        vector = torch.tensor([1.0, bad])
        start_sum(vector, group, compression)()
        assert not vector.isfinite().all()


def test_int4_carries_every_pair_of_levels_that_can_share_a_byte():
    pairs = torch.cartesian_prod(*[torch.arange(-7.0, 8)] * 2)
    blocks = pairs.repeat_interleave(64, dim=1)
    blocks[:, 0] = 7  # which makes each scale 1
    vector = blocks.flatten().clone()
    start_sum(vector, IdenticalRanks(), "int4")()
    assert torch.equal(vector, 2 * blocks.flatten())


def test_the_outer_step_is_nesterovs():
    parameters = FlatParameters(LinearModel(4, 4), CPU, torch.float32)
    outer = OuterOptimizer(parameters, LinkConfig(sync_every=5), IdenticalRanks())
    expected = parameters.master.clone()
    oracle = torch.optim.SGD([expected], lr=0.7, momentum=0.5, nesterov=True)
    for _ in range(3):
        expected.grad = torch.randn_like(expected)
        parameters.master -= expected.grad
        outer.local_updates = 5
        outer.step()
        oracle.step()
    torch.testing.assert_close(parameters.master, expected)


def test_short_rounds_move_the_weights_at_the_pace_of_whole_ones():
    parameters = FlatParameters(LinearModel(4, 4), CPU, torch.float32)
    outer = OuterOptimizer(parameters, LinkConfig(sync_every=50), IdenticalRanks())
    rates = []
    for updates in (*[50] * 20, 1, 22, 50):
        before = parameters.master[0].item()
        parameters.master += 0.01 * updates
        outer.local_updates = updates
        outer.step()
        rates.append((parameters.master[0].item() - before) / updates)
    assert rates[-4:] == pytest.approx([0.014] * 4, rel=1e-3)


def test_what_is_switched_off_brings_no_outer_step_forward():
    config = load_config(data=".", no_save=True, disable_validation=True)
    train_state = TrainState(None, num_updates=7, seconds=10**6)
    due = find_due_actions(config, train_state, ends_epoch=True, updated=True, saved_at=0)
    assert (due.save, due.validate) == (False, False)


@pytest.mark.parametrize(
    ("busbw", "ranks", "phrases"),
    [
        (4.0, 2, ["up to about 1% of each update (0.01 s)\n"]),
        (0.08, 2, ["to 20% with --grad-compress bf16."]),
        (0.05, 2, ["up to about 44%", "to 17% with --grad-compress int8."]),
        (0.02, 2, ["to 21% with --grad-compress int4."]),
        (0.004, 2, ["more slowly than one", "--update-freq 30 ", "int8 --sync-every 20 "]),
        (0.02, 16, ["with --grad-compress bf16, or", "bf16 --sync-every 20 "]),
    ],
)
def test_the_cost_of_the_link_and_the_advice(caplog, busbw, ranks, phrases):
    caplog.set_level("INFO")
    LinkCost(LinkConfig(), busbw, 10**7, 1.0, micro_batches=ranks, world_size=ranks).log()
    assert [phrase for phrase in phrases if phrase not in caplog.text] == []


def test_the_advice_names_the_flags_that_set_this_runs_batch(caplog):
    LinkCost(
        LinkConfig(), 0.004, 10**7, 1.0, 2, 2, is_total_fixed=True, chosen_max_tokens=512
    ).log()
    assert "--micro-batches-per-update 60 --max-tokens 512 (larger" in caplog.text
    assert "--update-freq" not in caplog.text


@pytest.mark.parametrize(("seconds", "warnings"), [(1.2, 0), (2, 1)])
def test_balance_is_suggested_once_when_a_rank_keeps_the_others_waiting(caplog, seconds, warnings):
    timings = RankTimings(2, may_suggest_balance=True)
    for _ in range(99):
        timings.record([RankTiming(100, 1), RankTiming(100, seconds)])
    assert (
        caplog.text.count("keep waiting for rank 1, which has 50%")
        == len(caplog.records)
        == warnings
    )


@pytest.mark.parametrize(
    "option",
    [{"balance": True}, {"sync_every": 2}, {"optimizer": "muon"}, {"grad_compress": "int4"}],
)
def test_what_needs_the_whole_model_is_refused_with_sharding(option):
    with pytest.raises(ConfigError, match="does not work with --ddp-backend fully_sharded"):
        load_config(data=".", ddp_backend="fully_sharded", **option)


@pytest.mark.parametrize("compression", ["int4", slow("int8")])
def test_a_compressed_run_stays_close_and_its_ranks_stay_equal(runs, unbroken, compression):
    finish(runs.pair("--grad-compress", compression))
    assert records(runs.folder / "node0", "drift") == []
    found, exact = (records(f, "valid")[-1]["loss"] for f in (runs.folder / "node0", unbroken))
    assert found != exact
    assert found == pytest.approx(exact, rel=0.01)


def test_local_steps_learn_and_survive_a_killed_worker(runs, unbroken):
    killed = inject(step="kill", at_updates=[12], once=True)
    finish(runs.pair("--sync-every", 3, "--grad-compress", "bf16", env=(None, killed)))
    assert [start["num_updates"] for start in records(runs.folder / "node0", "start")] == [0, 8]
    assert records(runs.folder / "node0", "drift") == []
    first, second = (last_checkpoint(runs.folder / node) for node in ("node0", "node1"))
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)
    for kind, is_shared in (("outer_momentum", True), ("exp_avg", False)):
        pair = [
            c.training.optimizer[f"{kind}.encoder.embed_tokens.weight"] for c in (first, second)
        ]
        assert pair[0].any()
        assert torch.equal(*pair) == is_shared
    found, exact = (records(f, "valid")[-1]["loss"] for f in (runs.folder / "node0", unbroken))
    assert found == pytest.approx(exact, rel=0.03)


def test_a_balanced_run_takes_the_same_updates(runs):
    flags = ("--batch-size", 5, "--max-update", 6)
    finish(
        runs.pair(*flags, "--update-freq", 4, "--balance", env=(None, inject(seconds_per_pass=0.1)))
    )
    runs.alone(*flags, "--update-freq", 8).finish()
    assert_same_losses(runs.folder / "node1", runs.folder / "run")
    assert_close_state(runs.folder / "node1", runs.folder / "run")


@pytest.mark.slow
def test_muon_beats_adam_here_and_resumes_exactly_on_two_ranks(runs, unbroken):
    runs.alone("--optimizer", "muon", "--update-freq", 2).finish()
    runs.alone(
        "--optimizer", "muon", "--update-freq", 2, "--max-update", 11, save_dir="node0"
    ).finish()
    finish(runs.pair("--optimizer", "muon"))
    assert_same_state(runs.folder / "node1", runs.folder / "run")
    found, by_adam = (records(f, "valid")[-1]["loss"] for f in (runs.folder / "run", unbroken))
    assert found < by_adam
    assert re.search("state of --optimizer muon.*--reset-optimizer", runs.alone().finish(2).stderr)
