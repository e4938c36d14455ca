"""These tests cover --average-decay, the running average of the weights."""

import pytest
import torch

from mtdist import ConfigError, load_config
from mtdist.training.optim.weight_average import WeightAverage
from tests.support.runs import (
    assert_close_state,
    assert_same_losses,
    assert_same_state,
    finish,
    last_checkpoint,
    records,
)

DECAY = 0.6  # which the warm-up reaches after 13 updates
AVERAGED = ("--average-decay", DECAY)


@pytest.fixture(scope="module")
def averaged(run_once):
    return run_once("--update-freq", 2, *AVERAGED, "--save-interval-updates", 1)


def read_trained_weights(folder, stem="checkpoint_last"):
    tensors = last_checkpoint(folder, stem).training.optimizer
    return {n.removeprefix("master."): t for n, t in tensors.items() if n.startswith("master.")}


def test_averaging_does_not_change_the_training(averaged, unbroken):
    expected = last_checkpoint(unbroken).weights
    torch.testing.assert_close(read_trained_weights(averaged), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("update", "kept"), [(3, 3 / 12), (19, DECAY)])
def test_checkpoints_hold_the_average(averaged, update, kept):
    (old,), (new,) = (averaged.glob(f"checkpoint_*_{n}.safetensors") for n in (update - 1, update))
    earlier, trained = last_checkpoint(averaged, old.stem), read_trained_weights(averaged, new.stem)
    expected = {n: kept * w + (1 - kept) * trained[n] for n, w in earlier.weights.items()}
    torch.testing.assert_close(last_checkpoint(averaged, new.stem).weights, expected)


def test_the_saved_average_is_what_was_validated(averaged, unbroken, in_process):
    start = ("--finetune-from-model", averaged / "checkpoint_last.pt")
    in_process.alone(*start, "--lr", 1e-20, "--max-update", 1).finish()
    again, own, plain = (
        records(folder, "valid")[-1]["loss"]
        for folder in (in_process.folder / "run", averaged, unbroken)
    )
    assert again == pytest.approx(own)
    assert own != pytest.approx(plain)


def test_resuming_is_exact(averaged, in_process):
    for last_update in (11, 24):
        in_process.alone("--update-freq", 2, *AVERAGED, "--max-update", last_update).finish()
    assert_same_state(in_process.folder / "run", averaged)


def test_resuming_is_exact_in_16_bits_with_frozen_weights(in_process):
    flags = (*AVERAGED, "--precision", "bf16", "--freeze", "encoder", "--eval-bleu=false")
    in_process.alone(*flags, "--max-update", 6, save_dir="whole").finish()
    for last_update in (3, 6):
        in_process.alone(*flags, "--max-update", last_update).finish()
    assert_same_state(in_process.folder / "run", in_process.folder / "whole")


def test_broken_weights_are_not_saved_behind_a_sound_average(in_process, monkeypatch):
    def update_and_break(average, num_updates):
        average._parameters.masters[0].fill_(torch.nan)

    in_process.alone(*AVERAGED, "--max-update", 3).finish()
    monkeypatch.setattr(WeightAverage, "update", update_and_break)
    assert "diverged" in in_process.alone(*AVERAGED, "--max-update", 4).finish(2).stderr
    assert last_checkpoint(in_process.folder / "run").training.train_state["num_updates"] == 3


def test_averaging_can_end_and_begin_during_a_run(unbroken, in_process):
    for flags in ((*AVERAGED, "--max-update", 9), ("--max-update", 17), AVERAGED):
        in_process.alone("--update-freq", 2, *flags).finish()
    found = read_trained_weights(in_process.folder / "run")
    torch.testing.assert_close(found, last_checkpoint(unbroken).weights, rtol=0, atol=0)


def test_two_sharded_ranks_equal_one_process(runs, run_once):
    expected = run_once("--update-freq", 2, *AVERAGED)
    finish(runs.pair(*AVERAGED, "--ddp-backend", "fully_sharded"))
    assert_close_state(runs.folder / "node1", expected)
    assert_same_losses(runs.folder / "node1", expected)


def test_local_updates_give_both_nodes_one_average(runs):
    flags = (*AVERAGED, "--sync-every", 4, "--max-update", 8)
    nodes = finish(runs.pair(*flags))
    first, second = (last_checkpoint(runs.folder / f"node{rank}").weights for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    trained = read_trained_weights(runs.folder / "node0")
    assert not any(torch.equal(first[name], trained[name]) for name in first)
    assert "drift" not in nodes[0].output


@pytest.mark.parametrize(
    ("flags", "decay"),
    [
        ({"store_ema": True}, 0.9999),
        ({"store_ema": True, "ema_decay": 0.99}, 0.99),
        ({"ema_decay": 0.99, "store_ema": True}, 0.99),
        ({"average_decay": 0.9, "store_ema": True}, 0.9),
        ({"ema_decay": 0.99}, 0),
        ({"ema_decay": 0.99, "store_ema": False}, 0),
    ],
)
def test_fairseqs_flags_set_the_decay(flags, decay):
    config = load_config(data="data", max_tokens=100, **flags)
    assert config.optimization.average_decay == decay


def test_opennmts_form_of_the_decay_is_refused():
    with pytest.raises(ConfigError, match=r"Did you mean 0\.9999\?"):
        load_config(data="data", max_tokens=100, average_decay=1e-4)
