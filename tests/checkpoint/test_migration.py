"""Format 1 is read as the current format, down to the cases that its stored run does not hold."""

import hashlib
import json
import shutil

import pytest
import safetensors.torch
from safetensors import safe_open

from mtdist import load_config
from mtdist.checkpoint.file import (
    Score,
    is_average,
    read_checkpoint,
    read_summary,
    read_training_options,
    verify_checkpoint,
    write_checkpoint,
)
from mtdist.checkpoint.names import BEST, LAST, PREVIOUS
from mtdist.config.sections.checkpoints import RESETS
from mtdist.training.data import TrainingData
from mtdist.training.train_state import BestScore, PlateauState, TrainState
from mtdist.training.validation.validator import make_score
from tests.checkpoint.conftest import FORMATS
from tests.support.runs import assert_same_state, finish, last_checkpoint, records

CONFIG = ("--config", "config.yaml")


@pytest.fixture
def folder(copy_stored_run):
    return copy_stored_run(1)


@pytest.fixture
def last(folder):
    return folder / f"{LAST}.safetensors"


def edit_manifest(path, edit):
    """Rewrite a file in its own format, after `edit` has changed its manifest in place."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    edit(manifest := json.loads(metadata["manifest"]))
    text = json.dumps(manifest)
    metadata |= {"manifest": text, "sha256": hashlib.sha256(text.encode()).hexdigest()}
    safetensors.torch.save_file(tensors, path, metadata)


def read_state(path):
    return TrainState.from_values(read_checkpoint(path, for_training=True).training.train_state)


def test_every_field_reaches_its_new_name(last):
    score = {"metric": "loss", "value": 2.5, "higher_is_better": False, "basis": "key"}
    stored = {
        "epoch_share": 0.25,
        "updates_in_a_row": 7,
        "skips_in_a_row": 1,
        "loss_scale": 64.0,
        "best": {"score": score, "validations": 9, "validations_since": 4, "is_fairseqs": True},
        "plateau": {"best": score, "bad_epochs": 2, "shrinks": 3},
    }
    edit_manifest(last, lambda manifest: manifest.update(branch=5, score=score))
    edit_manifest(last, lambda manifest: manifest["progress"].update(stored))
    state, expected = read_state(last), Score("loss", 2.5, False, "key")
    assert (state.epoch_fraction, state.loss_scale, state.stage) == (0.25, 64, 5)
    assert (state.updates_since_overflow, state.consecutive_overflows) == (7, 1)
    assert state.best == BestScore(expected, 9, num_bad_validations=4, from_fairseq=True)
    assert state.plateau_scheduler == PlateauState(expected, num_bad_epochs=2, num_reductions=3)
    assert (read_summary(last).stage, read_summary(last).score) == (5, expected)


def test_a_file_equals_its_copy_in_the_current_format(last, tmp_path):
    write_checkpoint(read_checkpoint(last, for_training=True), tmp_path / "copy")
    assert verify_checkpoint(tmp_path / "copy") == verify_checkpoint(last)


def test_an_average_belongs_to_no_run(last):
    run_keys = ("run_id", "progress", "branch", "score")
    edit_manifest(last, lambda manifest: [manifest.pop(key) for key in run_keys])
    assert is_average(last)
    assert read_checkpoint(last, for_training=True).training is None
    assert read_training_options(last)["lr"] == [0.02]


@pytest.mark.parametrize("resets", [0, 2])
@pytest.mark.parametrize(
    ("metric", "language", "is_tokenized", "bleu_tokenizer", "is_comparable"),
    [
        ("bleu", "de", False, "13a", True),
        ("bleu", "zh", False, "zh", True),
        ("bleu", "ja_XX", False, "ja-mecab", True),
        ("bleu", "ko-KR", False, "ko-mecab", True),
        ("bleu", "zh", True, "none", True),
        ("bleu", "zh", True, "zh", False),
        ("bleu", "th", False, "char", False),
        ("bleu", "zho_Hans", False, "zh", False),
        ("bleu", "de", False, "intl", False),
        ("chrf", "th", False, "char", True),
    ],
)
def test_a_stored_score_compares_only_under_its_own_tokeniser(
    last, metric, language, is_tokenized, bleu_tokenizer, is_comparable, resets
):
    options = {"best_checkpoint_metric": metric, "eval_tokenized_bleu": is_tokenized}
    config = load_config(data=FORMATS / "data-bin", eval_bleu=True, **options)
    corpus = TrainingData(config).valid[0]
    basis = f"{corpus.fingerprint}, eval_bleu_detok space"
    basis += ", eval_tokenized_bleu True" * is_tokenized + f", resets {resets}" * bool(resets)
    score = {"metric": metric, "value": 1, "higher_is_better": True, "basis": basis}
    edit_manifest(last, lambda manifest: manifest.update(score=score, languages=["en", language]))
    new = make_score(2, corpus, config, resets, bleu_tokenizer)
    assert read_summary(last).score.is_comparable(new) == is_comparable


def test_the_one_recorded_shard_may_be_among_others_but_not_gone(last):
    state = read_state(last)
    assert not state.has_other_data(["another shard", state.plan.corpus_fingerprint])
    assert state.has_other_data(["another shard"])


def test_other_data_keeps_the_earlier_model(folder, last, in_process):
    before = last.read_bytes()
    flags = ("--train-subset", "valid", "--max-update", 124)
    assert "the training data has changed" in in_process.train(*CONFIG, *flags).finish().stdout
    assert (folder / f"{LAST}.earlier_123.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("has_fairseqs_file", "score_resets", "exit_code"), [(True, 1, 0), (False, 0, 0), (False, 1, 3)]
)
def test_the_hash_of_fairseqs_last_checkpoint_is_not_taken_for_the_base_models(
    folder, last, in_process, has_fairseqs_file, score_resets, exit_code
):
    restore = {"file": "base.pt", "resets": RESETS, "sha256": "of another file"}
    stored = {"restores": [restore], "score_resets": score_resets}
    edit_manifest(last, lambda manifest: manifest["progress"].update(stored))
    shutil.copy(folder / f"{BEST}.pt", in_process.folder / "base.pt")
    if has_fairseqs_file:
        (folder / f"{LAST}.fairseq.pt").touch()
    flags = ("--finetune-from-model", "base.pt", "--max-update", 123)
    result = in_process.train(*CONFIG, *flags).finish(exit_code)
    assert ("now holds another model" in result.stderr) == bool(exit_code)


def test_a_damaged_new_file_falls_back_on_a_previous_one_of_format_1(folder, last, in_process):
    stored = last.read_bytes()
    in_process.train(*CONFIG, "--max-update", 124, "--keep-best-checkpoints", 0).finish()
    assert (folder / f"{PREVIOUS}.safetensors").read_bytes() == stored
    last.write_bytes(b"cut short")
    in_process.train(*CONFIG, "--max-update", 124).finish()
    assert [start["num_updates"] for start in records(folder, "start")] == [0, 123, 123]


def test_two_nodes_go_on_from_folders_of_both_formats(copy_stored_run, in_process, runs):
    """node1 is at the release's state, node0 has gone further, and neither has all best files."""
    node0, node1, alone = (copy_stored_run(1, name) for name in ("node0", "node1", "alone"))
    for name, max_update in (("node0", 124), ("alone", 124), ("alone", 128)):
        flags = ("--save-dir", name, "--max-update", max_update, "--update-freq", 2)
        in_process.train(*CONFIG, *flags).finish()
    for path in node0.glob(f"{BEST}.*"):
        path.unlink()
    commands = [("train", *CONFIG, "--max-update", 128, *runs.rendezvous(rank)) for rank in (0, 1)]
    finish([runs.processes.mtdist(*c, "--save-dir", f"node{r}") for r, c in enumerate(commands)])
    for node in (node0, node1):
        assert_same_state(node, alone)
        assert (node / f"{BEST}.pt").read_bytes() == (alone / f"{BEST}.pt").read_bytes()
        assert not [*node.glob("*earlier*")]


def test_a_file_from_before_the_release_begins_its_epoch_again(folder, in_process):
    shutil.rmtree(folder)
    folder.mkdir()
    shutil.copy(FORMATS / "unreleased-1.safetensors", folder / f"{LAST}.safetensors")
    in_process.train(*CONFIG).finish()
    updates = records(folder, "train_inner")
    assert [(r["epoch"], r["num_updates"]) for r in updates] == [(21, n) for n in range(124, 130)]
    assert last_checkpoint(folder).training.train_state["epoch"] == 22
