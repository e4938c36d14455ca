"""These tests check what a run leaves in its folder, and how it meets bad numbers and flags."""

import filecmp
import re
import shutil
import sys

import pytest

from mtdist import load_config
from tests.support.hosts import require_namespaces
from tests.support.processes import MTDIST
from tests.support.runs import (
    RECIPE,
    TOTAL_UPDATES,
    assert_same_state,
    finish,
    inject,
    last_checkpoint,
    records,
)


def names(folder, pattern):
    return sorted(path.stem for path in folder.glob(pattern))


def test_the_save_folder(unbroken, toy_bin):
    stems = ["checkpoint1", "checkpoint2", "checkpoint3", "checkpoint_best", "checkpoint_last"]
    assert names(unbroken, "*.pt") == stems
    assert names(unbroken, "*.safetensors") == [*stems, "checkpoint_last.previous"]
    assert (unbroken / "checkpoint_last.pt").readlink().name == "checkpoint_last.safetensors"
    as_typed = {"data": toy_bin, "update_freq": 2, "save_dir": "run", "distributed_world_size": 1}
    assert load_config(unbroken / "config.yaml") == load_config(RECIPE, **as_typed)
    losses = [record["loss"] for record in records(unbroken, "valid")]
    assert losses[0] > losses[1] > losses[2]


def test_intervals_and_the_best_checkpoint(in_process):
    # With so low a rate, every validation scores as the first, which stays the best.
    flags = "--save-interval-updates 10 --validate-interval-updates 4 --validate-interval 9"
    flags += " --no-epoch-checkpoints --lr 1e-30 --eval-bleu=false"
    in_process.alone(*flags.split(), "--max-update", 9).finish()
    in_process.alone(*flags.split(), "--max-update", 0, "--max-epoch", 1).finish()
    folder, validations = in_process.folder / "run", records(in_process.folder / "run", "valid")
    assert [record["num_updates"] for record in validations] == [4, 8, 9, 10, 12, 15]
    assert {record["best_loss"] for record in validations[1:]} == {validations[0]["loss"]}
    assert names(folder, "*.pt") == ["checkpoint_1_10", "checkpoint_best", "checkpoint_last"]
    shutil.copy(folder / "checkpoint_best.pt", folder / "checkpoint_last.safetensors")
    assert last_checkpoint(folder).training.train_state["num_updates"] == 4


def test_an_epoch_is_finished_by_the_plan_that_it_began_with(in_process):
    in_process.alone("--max-update", 5).finish()
    log = in_process.alone("--batch-size", 100, "--max-update", 0, "--max-epoch", 2).finish().stdout
    assert "--batch-size was 20 and is 100" in log
    sizes = [record["bsz"] for record in records(in_process.folder / "run", "train_inner")]
    assert sizes == [20] * 15 + [100] * 3


def test_a_new_run_never_overwrites_a_lone_best_checkpoint(in_process, unbroken):
    (in_process.folder / "run").mkdir()
    best = shutil.copy(unbroken / "checkpoint_best.safetensors", in_process.folder / "run")
    assert "This run would overwrite" in in_process.alone().finish(3).stderr
    assert filecmp.cmp(best, unbroken / "checkpoint_best.safetensors", shallow=False)


def test_a_resume_from_further_back_keeps_the_best_and_the_subword_model(in_process, unbroken):
    folder = shutil.copytree(unbroken, in_process.folder / "run", symlinks=True)
    (folder / "checkpoint_last.safetensors").unlink()
    in_process.data = shutil.copytree(
        in_process.data, in_process.folder / "bin", ignore=shutil.ignore_patterns("spm.*")
    )
    in_process.alone("--update-freq", 2, "--max-update", 18).finish()
    assert filecmp.cmp(
        folder / "checkpoint_best.pt", unbroken / "checkpoint_best.pt", shallow=False
    )
    assert last_checkpoint(folder).tokenizer.target.subwords


def test_weights_that_overflow_are_not_saved(in_process, unbroken):
    shutil.copytree(unbroken, in_process.folder / "run", symlinks=True)
    flags = ("--lr", "1e30", "--max-update", 99, "--save-interval-updates", 1)
    assert "diverged" in in_process.alone(*flags).finish(2).stderr
    assert_same_state(in_process.folder / "run", unbroken)


def test_a_missing_tokeniser_is_refused_before_the_first_update(in_process, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacremoses", None)
    result = in_process.alone("--eval-bleu-detok", "moses")
    assert "pip install sacremoses" in result.finish(2).stderr
    assert "begin training" not in result.stdout


@pytest.mark.parametrize(("mount", "message"), [("ro", "Read-only"), ("size=200k", "MB free")])
def test_a_folder_that_cannot_take_a_checkpoint_is_refused_before_the_first_update(
    runs, mount, message
):
    require_namespaces()
    script = f'mkdir run && mount -t tmpfs -o {mount} none run && exec "$@"'
    train = (*MTDIST, "train", runs.data, "--config", RECIPE, "--save-dir", "run")
    result = runs.processes.start("unshare", "-rm", "sh", "-c", script, "sh", *train).finish(3)
    assert message in result.stderr
    assert "begin training" not in result.stdout


def test_a_resume_with_another_shape_is_refused(in_process, unbroken):
    shutil.copytree(unbroken, in_process.folder / "run", symlinks=True)
    result = in_process.alone("--decoder-layers", 3, "--max-update", 99).finish(2)
    assert "--decoder-layers was 2 and is 3" in result.stderr
    assert_same_state(in_process.folder / "run", unbroken)


def test_damage_everywhere_is_never_a_fresh_start(runs):
    (runs.folder / "node1").mkdir()
    (runs.folder / "node1" / "checkpoint_last.safetensors").write_bytes(b"cut short")
    assert all("No node has an intact one" in n.stderr for n in finish(runs.pair(), 3))


def test_checkpoints_of_different_runs_are_refused(runs, unbroken):
    shutil.copytree(unbroken, runs.folder / "node0", symlinks=True)
    runs.alone("--max-update", 1, save_dir="node1").finish()
    assert all("different runs" in node.stderr for node in finish(runs.pair(), 3))
    assert last_checkpoint(runs.folder / "node1").training.train_state["num_updates"] == 1


def test_two_nodes_may_share_a_folder_but_two_jobs_may_not(runs):
    nodes = [runs.node(rank, "--max-update", 0, save_dir="run") for rank in (0, 1)]
    nodes[0].wait_for("Saved checkpoint")
    assert "Another job is saving to run" in runs.alone().finish(3).stderr
    nodes[0].popen.terminate()
    finish(nodes, 143)
    assert len(records(runs.folder / "run", "start")) == 1


def test_a_nan_on_one_rank_is_skipped_by_all(runs):
    nodes = finish(runs.pair(env=(None, inject(step="nan", at_updates=[3], once=True))))
    assert [node.stdout.count("skipping the batch") for node in nodes] == [1, 1]
    assert_same_state(runs.folder / "node0", runs.folder / "node1")
    assert all(w.isfinite().all() for w in last_checkpoint(runs.folder / "node0").weights.values())


def test_a_run_that_diverges_stops_with_its_last_good_weights(runs):
    result = runs.alone(env=inject(step="nan", at_updates=[17])).finish(2)
    assert "diverged after update 17" in result.stderr
    assert last_checkpoint(runs.folder / "run").training.train_state["num_updates"] == 15


def test_fp16_finds_its_loss_scale(in_process):
    log = in_process.alone("--fp16", "--fp16-init-scale", 2**20).finish().stdout
    scales = [float(scale) for scale in re.findall(r"skipping the batch, loss scale (\S+)", log)]
    assert scales[:3] == [2**19, 2**18, 2**17]
    last = records(in_process.folder / "run", "train_inner")[-1]
    assert (last["num_updates"], last["loss_scale"]) == (TOTAL_UPDATES, scales[-1])


@pytest.mark.slow
def test_overflows_at_the_very_end_are_saved_if_the_weights_validate(in_process):
    flags = ("--fp16", "--fp16-init-scale", 1e8, "--update-freq", 5, "--max-epoch", 1)
    in_process.alone(*flags).finish()
    assert last_checkpoint(in_process.folder / "run").training.train_state["epoch"] == 2
    assert (
        "diverged"
        in in_process.alone(*flags, "--disable-validation", save_dir="blind").finish(2).stderr
    )


def test_sentence_avg_divides_by_sentences(in_process, unbroken):
    in_process.alone("--update-freq", 2, "--sentence-avg", "--max-update", 1).finish()
    found, by_token = (records(f, "train_inner")[0] for f in (in_process.folder / "run", unbroken))
    for name in ("gnorm", "loss"):
        assert found[name] * found["bsz"] == pytest.approx(by_token[name] * by_token["wpb"])
    assert found["nll_loss"] == by_token["nll_loss"]
