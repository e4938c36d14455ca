"""These tests check that an update does not depend on which rank computes it, or on when."""

import shutil
import signal

import pytest
import torch

from tests.support.requirements import slow
from tests.support.runs import (
    NO_DROPOUT,
    TOTAL_UPDATES,
    assert_same_losses,
    assert_same_state,
    finish,
    inject,
    last_checkpoint,
    records,
)


def statistics(folder, event, *names):
    return [[record[name] for name in names] for record in records(folder, event)]


def test_two_ranks_equal_one_rank_with_update_freq_2(runs, unbroken):
    finish(runs.pair())
    for node in ("node0", "node1"):
        assert_same_state(runs.folder / node, unbroken)
        for event, names in (("train_inner", ("gnorm", "wpb", "bsz")), ("valid", ("bleu",))):
            found = statistics(runs.folder / node, event, "loss", "nll_loss", *names)
            assert found == statistics(unbroken, event, "loss", "nll_loss", *names)
    sizes = [record["bsz"] for record in records(unbroken, "train_inner")]
    assert sizes == ([40] * 7 + [20]) * 3, "each epoch should end with a rank left idle"


def test_r_drop_changes_an_update_only_where_dropout_makes_its_two_passes_differ(in_process):
    flags = ("--max-update", 3, "--update-freq", 2, "--disable-validation", *NO_DROPOUT)
    variants = {
        "plain": (),
        "alike": ("--rdrop-alpha", 5),
        "weak": ("--rdrop-alpha", 1, "--word-dropout", 0.3),
        "strong": ("--rdrop-alpha", 5, "--word-dropout", 0.3),
    }
    finish([in_process.alone(*flags, *own, save_dir=name) for name, own in variants.items()])
    plain, alike, weak, strong = (
        statistics(
            in_process.folder / name, "train_inner", "loss", "nll_loss", "gnorm", "wpb", "bsz"
        )
        for name in variants
    )
    torch.testing.assert_close(alike, plain, rtol=1e-3, atol=0)
    assert strong[0][0] > weak[0][0]
    assert strong[0][1] == weak[0][1]


def test_r_drop_begins_at_its_fraction_of_the_run_and_resumes_exactly(in_process):
    flags = ("--max-update", 4, "--update-freq", 2, "--disable-validation")
    late = (*flags, "--rdrop-alpha", 5, "--rdrop-start", 0.5, "--rdrop-decoder-only")
    in_process.alone(*flags, save_dir="plain").finish()
    in_process.alone(*late, "--save-interval-updates", 1, save_dir="late").finish()
    plain, found = (
        statistics(in_process.folder / name, "train_inner", "loss") for name in ("plain", "late")
    )
    assert [own == other for own, other in zip(found, plain, strict=True)] == [1, 1, 0, 0]
    restore = ("--restore-file", in_process.folder / "late" / "checkpoint_1_1.pt")
    in_process.alone(*late, *restore, save_dir="resumed").finish()
    assert statistics(in_process.folder / "resumed", "train_inner", "loss") == found[1:]


def test_the_comparison_would_notice_other_dropout_masks(in_process, unbroken):
    in_process.alone("--update-freq", 2, "--activation-dropout", 0.1001).finish()
    with pytest.raises(AssertionError):
        assert_same_state(in_process.folder / "run", unbroken)


@pytest.mark.parametrize("precision", ["bf16", slow("fp16")])
def test_two_ranks_equal_one_in_16_bits_too_and_across_a_resume(runs, unbroken, precision):
    flags = (f"--{precision}", "--fp16-scale-window", 5)
    alone = runs.alone("--update-freq", 2, *flags)
    finish(runs.pair(*flags, "--max-update", 11))
    finish([*runs.pair(*flags), alone])
    assert_same_state(runs.folder / "node1", runs.folder / "run")
    found, in_fp32 = (records(f, "valid")[-1]["loss"] for f in (runs.folder / "run", unbroken))
    assert found != in_fp32
    assert found == pytest.approx(in_fp32, rel=0.01)


def test_three_local_ranks_differ_from_one_only_by_rounding(runs):
    flags = ("--max-update", 3, "--batch-size", 40)
    alone = runs.alone("--update-freq", 3, *flags)
    finish([runs.alone("--distributed-world-size", 3, *flags, save_dir="three"), alone])
    found, expected = (
        statistics(runs.folder / name, "train_inner", "loss", "gnorm", "bsz")
        for name in ("three", "run")
    )
    assert len(found) == 3, "the ranks share a folder, so only one should write to it"
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("stop", "exit_code"), [("sigterm", 143), slow("sigint", 130)])
def test_a_run_stopped_by_a_signal_and_resumed_equals_an_unbroken_one(
    runs, unbroken, stop, exit_code
):
    nodes = finish(runs.pair(env=(None, inject(step=stop, at_updates=[10]))), exit_code)
    name = signal.Signals(exit_code - 128).name
    assert all(f"Stopped by {name} after update 11" in node.stderr for node in nodes)
    finish(runs.pair())
    assert_same_state(runs.folder / "node0", unbroken)
    updates = [record["num_updates"] for record in records(runs.folder / "node0", "train_inner")]
    assert updates == list(range(1, TOTAL_UPDATES + 1)), "no batch is replayed"
    for event, names in (("train", ("loss", "gnorm")), ("valid", ("loss",))):
        assert statistics(runs.folder / "node0", event, *names) == statistics(
            unbroken, event, *names
        )
    assert last_checkpoint(runs.folder / "node0").training.train_state["best"] is not None


@pytest.mark.parametrize("holder", [0, slow(1)])
def test_a_resume_works_when_only_one_node_has_the_checkpoint(runs, unbroken, holder):
    # The first part runs on one rank, so the world size changes as well.
    runs.alone("--update-freq", 2, "--max-update", 11, save_dir=f"node{holder}").finish()
    nodes = finish(runs.pair())
    assert f"from rank {holder} to rank {1 - holder}" in nodes[0].stdout
    for rank in (0, 1):
        assert_same_state(runs.folder / f"node{rank}", unbroken)
        assert records(runs.folder / f"node{rank}", "start")[-1]["num_updates"] == 11


def test_the_node_with_the_older_checkpoint_gets_the_newer_one(runs, unbroken):
    shutil.copytree(unbroken, runs.folder / "node1", symlinks=True)
    (runs.folder / "node0").mkdir()
    shutil.copy(unbroken / "checkpoint1.pt", runs.folder / "node0" / "checkpoint_last.safetensors")
    nodes = finish(runs.pair())
    assert "begin training" not in nodes[0].stdout
    for name in ("checkpoint_last.safetensors", "checkpoint_best.safetensors"):
        assert (runs.folder / "node0" / name).read_bytes() == (unbroken / name).read_bytes()


@pytest.mark.parametrize("backend", ["pytorch_ddp", slow("fully_sharded")])
def test_fewer_batches_than_ranks_and_one_validation_sentence(runs, toy_text, backend):
    for language in ("en", "xx"):
        lines = (toy_text / f"train.{language}").read_text().splitlines(True)
        (runs.folder / f"few.{language}").write_text("".join(lines[:5]))
        (runs.folder / f"one.{language}").write_text(lines[0])
    flags = "-s en -t xx --trainpref few --validpref one --joined-dictionary"
    runs.processes.mtdist("preprocess", *flags.split()).finish()
    runs.data, flags = "data-bin", ("--max-update", 3, "--ddp-backend", backend)
    finish([*runs.pair(*flags), runs.alone(*flags)])
    assert [record["bsz"] for record in records(runs.folder / "node1", "train")] == [5, 5, 5]
    assert_same_losses(runs.folder / "node1", runs.folder / "run")


@pytest.mark.parametrize("fault", ["drifting weight", slow("drifting moment")])
def test_one_bit_of_drift_is_noticed_and_repaired_from_rank_0(runs, unbroken, fault):
    # In an epoch's last update rank 1 computes nothing, so the drift cannot reach rank 0.
    nodes = finish(runs.pair(env=(None, inject(step=fault, at_updates=[7, 15]))))
    assert nodes[0].stdout.count("rank 1 had drifted") == 1
    assert [r["num_updates"] for r in records(runs.folder / "node0", "drift")] == [8, 16]
    assert_same_state(runs.folder / "node1", unbroken)


@pytest.mark.slow
def test_drift_is_looked_for_between_validations_too(runs):
    flags = ("--batch-size", 1, "--max-update", 101, "--disable-validation", "--log-interval", 99)
    finish(runs.pair(*flags, env=(None, inject(step="drifting weight", at_updates=[99]))))
    assert [r["num_updates"] for r in records(runs.folder / "node0", "drift")] == [100]
