"""These tests check which precision a run takes, and that int8 trains as the others do."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from torch import nn

from mtdist import Translator, load_config
from mtdist.cluster.worker.group import Group
from mtdist.model.cpu import int8
from mtdist.training import precision
from mtdist.training.data import TrainingData
from tests.support.models import CPU
from tests.support.requirements import CPU_FLAGS, needs_int8, slow
from tests.support.runs import RECIPE, assert_same_state, finish, inject, records
from tests.support.steps import make_step, take_update

WITH_VNNI = inject(precisions=["int8", "fp32"])
INT8 = ("--precision", "int8", "--optimizer", "muon", "--rdrop-alpha", 1)


def list_precisions(*folders):
    return {record["precision"] for folder in folders for record in records(folder, "start")}


@pytest.mark.parametrize("wanted", ["auto", "int8"])
def test_nodes_agree_on_the_best_precision_that_both_have(runs, wanted):
    both = ["fp16", "fp32"]
    nodes = inject(precisions=["int8", "bf16", *both]), inject(precisions=both)
    finish(runs.pair("--precision", wanted, "--max-update", 1, env=nodes))
    assert list_precisions(runs.folder / "node0", runs.folder / "node1") == {"fp16"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"precision": "int8"}, "int8"),
        ({"precision": "auto"}, "fp32"),
        ({"precision": "int8", "compile": True}, "fp32"),
    ],
)
def test_int8_is_taken_only_if_it_is_asked_for_and_applies(monkeypatch, options, expected):
    monkeypatch.setattr(precision, "has_fast_int8", lambda device: True)
    monkeypatch.setattr(precision, "list_fast_precisions", lambda device: ["fp32"])
    config, start = load_config(data=".", **options), SimpleNamespace(pretrained=None)
    assert precision.agree_on_precision(config, start, CPU, Group()) == expected


@needs_int8
def test_in_int8_unlike_nodes_that_resume_have_the_weights_of_one_rank(runs):
    nodes = inject(precisions=["int8", "bf16", "fp32"]), WITH_VNNI
    finish([runs.alone(*INT8, "--update-freq", 2, "--max-update", 6, env=WITH_VNNI)])
    for updates in (3, 6):
        finish(runs.pair(*INT8, "--max-update", updates, env=nodes))
    assert list_precisions(*(runs.folder / name for name in ("run", "node0", "node1"))) == {"int8"}
    for name in ("node0", "node1"):
        assert_same_state(runs.folder / name, runs.folder / "run")


@needs_int8
@pytest.mark.parametrize(
    "flags", ["", slow("--ddp-backend fully_sharded --checkpoint-activations")], ids=bool
)
def test_int8_learns_as_fp32_does(runs, unbroken, flags):
    finish(runs.pair("--precision", "int8", *flags.split(), env=(WITH_VNNI, WITH_VNNI)))
    for event in ("train_inner", "valid"):
        found, exact = (
            [record["loss"] for record in records(folder, event)]
            for folder in (runs.folder / "node0", unbroken)
        )
        assert exact != found == pytest.approx(exact, rel=0.005)


@needs_int8
def test_an_update_takes_all_three_products_of_every_matrix_in_int8(toy_bin):
    config = load_config(RECIPE, data=toy_bin)
    data = TrainingData(config)
    step, corpus = make_step(config, data.tokenizer, Group(), CPU, "int8"), data.open_corpus(1)
    with mock.patch.object(int8, "multiply", wraps=int8.multiply) as multiply:
        take_update(step, corpus, [np.arange(20)])
    matrices = sum(isinstance(module, nn.Linear) for module in step.state.gather_model().modules())
    kinds = Counter(call.kwargs.get("is_gradient", False) for call in multiply.call_args_list)
    assert kinds == {False: matrices, True: 2 * matrices}


@needs_int8
def test_a_cpu_with_vnni_takes_int8_unless_it_has_amx():
    assert precision.has_fast_int8(CPU) == ("amx_tile" not in CPU_FLAGS)


def test_other_commands_take_int8_for_fp32(unbroken):
    path, lines = unbroken / "checkpoint_last.pt", ["a b c"]
    found, expected = (
        Translator(path, precision=name, cpu=True, max_len_b=5).translate_nbest(lines, 2)
        for name in ("int8", "fp32")
    )
    assert found == expected
