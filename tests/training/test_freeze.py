"""Frozen weights stay as they were loaded, and parameters may go unused on some ranks."""

import sys

import pytest
import torch
from torch.testing import assert_close

from mtdist import ConfigError, load_config
from mtdist.cluster.worker.group import Group
from mtdist.model.device import DTYPES
from tests.support.processes import Processes
from tests.support.runs import assert_same_state, inject, last_checkpoint
from tests.training.freeze_program import CASES, EXACT_CASES, UPDATES, train

EXACTLY = {"rtol": 0, "atol": 0}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, fork_server, pytestconfig):
    """Return each rank's results for every case, from one pair of real processes."""
    # Neither writes C++. aot_eager also traces backward, which takes a minute.
    compiler = "aot_eager" if pytestconfig.getoption("--all") else "eager"
    program = (sys.executable, "-m", "tests.training.freeze_program")
    folder, env = tmp_path_factory.mktemp("freeze"), inject() | {"GLOO_SOCKET_IFNAME": "lo"}
    with Processes(folder, fork_server) as processes:
        for process in [processes.start(*program, rank, compiler, env=env) for rank in (0, 1)]:
            process.finish(seconds=280)
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


def list_unchanged(weights, initial):
    return {name for name in initial if torch.equal(weights[name], initial[name])}


@pytest.mark.parametrize("case", EXACT_CASES)
def test_two_ranks_equal_one(two_ranks, case):
    found, expected = two_ranks[0][case], train(Group(), **CASES[case] | {"compile": False})
    assert found["norms"] == pytest.approx(expected["norms"], rel=1e-4)
    for tensors in ("weights", "moments"):
        assert_close(found[tensors], expected[tensors], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_only_trainable_weights_move_and_all_ranks_hold_the_same(two_ranks, case):
    first, second = (results[case] for results in two_ranks)
    initial, trainable = first["initial"], set(first["trainable"])
    assert (trainable < initial.keys()) == ("freeze" in CASES[case])
    assert list_unchanged(first["weights"], initial) == initial.keys() - trainable
    assert {name.partition(".")[2] for name in first["moments"]} == trainable
    assert_close(first["weights"], second["weights"], **EXACTLY)
    dtype = DTYPES[CASES[case].get("precision", "fp32")]
    rounded = {name: weight.to(dtype) for name, weight in first["weights"].items()}
    for result in (first, second):
        assert_close(result["computing weights"], rounded, **EXACTLY)
    assert first["drifted"] == ([1] if case == "drift" else [])


def test_frozen_weights_cross_the_link_only_to_be_repaired(two_ranks):
    result = two_ranks[0]["encoder, replicated"]
    trainable_size = sum(result["weights"][name].numel() for name in result["trainable"])
    assert result["reduced elements"] == len(UPDATES) * trainable_size
    assert two_ranks[0]["drift"]["repaired vectors"] == 1


def test_frozen_layers_compile_once(two_ranks):
    # The graphs are the probe's, the encoder layers' and the decoder layers'.
    assert [results["compiled, sharded"]["graphs"] for results in two_ranks] == [3, 3]


def test_freezing_everything_or_an_unknown_part_is_refused():
    with pytest.raises(ConfigError, match="nothing to train"):
        load_config(data=".", freeze="decoder,encoder")
    with pytest.raises(ConfigError, match=r"--freeze.*'embeddings', 'encoder' or 'decoder'"):
        load_config(data=".", freeze="attention")


@pytest.mark.parametrize("empty", ["", []])
def test_an_empty_list_overrides_a_config_files_parts(tmp_path, empty):
    (tmp_path / "run.yaml").write_text("freeze: encoder")
    assert load_config(tmp_path / "run.yaml", data=".").optimization.freeze == ("encoder",)
    assert load_config(tmp_path / "run.yaml", data=".", freeze=empty).optimization.freeze is None


def test_fine_tuning_in_bf16_keeps_frozen_weights_exact_and_resumes_exactly(in_process, unbroken):
    flags = ("--finetune-from-model", unbroken / "checkpoint_last.safetensors")
    flags += ("--freeze", "encoder", "--precision", "bf16", "--disable-validation")
    output = in_process.alone(*flags, "--max-update", 4, save_dir="whole").finish().stdout
    for updates in (2, 4):
        in_process.alone(*flags, "--max-update", updates).finish()
    assert "--freeze encoder: training" in output
    assert "random weights" not in output
    assert_same_state(in_process.folder / "run", in_process.folder / "whole")
    initial, weights = (last_checkpoint(f).weights for f in (unbroken, in_process.folder / "run"))
    assert list_unchanged(weights, initial) == {n for n in initial if n.startswith("encoder.")}


def test_freezing_random_weights_gets_a_warning(in_process):
    run = in_process.alone("--freeze", "decoder", "--max-update", 1, "--disable-validation")
    assert "--freeze keeps random weights" in run.finish().output


def test_the_advice_for_freezing_less_works_in_a_fine_tuning_run(in_process, unbroken):
    def fine_tune(base, *flags, save_dir="run"):
        flags += ("--finetune-from-model", base / "checkpoint_last.pt", "--disable-validation")
        return in_process.alone(*flags, save_dir=save_dir)

    fine_tune(unbroken, "--freeze", "encoder", "--max-update", 1).finish()
    refusal = fine_tune(unbroken, "--reset-optimizer", "--max-update", 2).finish(2).stderr
    assert "--reset-optimizer" not in refusal
    assert "--finetune-from-model and another --save-dir" in refusal
    fine_tune(in_process.folder / "run", "--max-update", 2, save_dir="next").finish()
    first, second = (last_checkpoint(in_process.folder / name).weights for name in ("run", "next"))
    assert not list_unchanged(second, first)


def test_a_resume_may_freeze_more_but_needs_a_new_optimizer_to_freeze_less(in_process):
    def train_to(updates, *flags, exit_code=0):
        run = in_process.alone("--disable-validation", "--max-update", updates, *flags)
        return run.finish(exit_code).stderr, last_checkpoint(in_process.folder / "run").weights

    _, first = train_to(2)
    _, second = train_to(4, "--freeze", "embeddings")
    assert list_unchanged(second, first) == {"encoder.embed_tokens.weight"}
    refusal, third = train_to(6, exit_code=2)
    assert "such as encoder.embed_tokens.weight" in refusal
    assert "--reset-optimizer" in refusal
    assert list_unchanged(third, second) == second.keys()
    _, fourth = train_to(2, "--reset-optimizer")
    assert not list_unchanged(fourth, third)
