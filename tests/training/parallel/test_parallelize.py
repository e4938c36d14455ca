"""These tests check that sharding, checkpointing, offloading and compiling change no loss."""

import json
import sys

import pytest
import torch

from mtdist.cluster.worker.group import Group
from mtdist.config.sections.parallel import LinkConfig, ParallelConfig
from mtdist.model.native.packing import pack_pairs
from mtdist.training.parallel.parallelize import parallelize
from tests.support.models import CPU, random_model, random_sentences
from tests.support.requirements import slow
from tests.support.runs import (
    NO_DROPOUT,
    RECIPE,
    assert_close_state,
    assert_same_losses,
    finish,
    inject,
    records,
)
from tests.training.parallel.combinations_worker import (
    PAIRWISE_VARIABLE,
    folder_name,
    list_combinations,
)

SHARDED = ("--ddp-backend", "fully_sharded")
AS_A_GPU = "tests.support.faults.gpu_path.compute_as_a_gpu"


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("compiler", "attention"),
    [
        ("eager", "products"),
        slow("aot_eager", "products"),
        slow("aot_eager", "padded"),
        slow("inductor", "products"),
    ],
)
def test_every_combination_gives_one_processs_losses(runs, compiler, attention):
    # eager only captures the graphs. aot_eager also traces backward, and inductor writes C++.
    env = inject(compiler=compiler, patches={AS_A_GPU: {}} if attention == "padded" else {})
    env[PAIRWISE_VARIABLE] = "1" * (is_pairwise := compiler == "eager")  # to keep CI short
    # An epoch's last update has three micro-batches of four, and the tied matrix is clipped too.
    flags = ("--max-update", 5, "--clip-norm", 0.5)
    program = (
        sys.executable,
        "-m",
        "tests.training.parallel.combinations_worker",
        runs.data,
        "--config",
        RECIPE,
    )
    if compiler == "inductor":  # so that the two ranks find the kernels in torch's cache
        runs.alone(*flags, "--update-freq", 4, *NO_DROPOUT, "--compile").finish(seconds=500)
    runs.alone(*flags, "--update-freq", 4, save_dir="dropout", env=env).finish()
    runs.alone(*flags, "--update-freq", 4, *NO_DROPOUT, save_dir="none", env=env).finish()
    workers = runs.processes.start(
        *program,
        *flags,
        "--distributed-world-size",
        2,
        "--update-freq",
        2,
        env=env,
    )
    assert "without --compile" not in workers.finish(seconds=600).stdout
    assert [r["bsz"] for r in records(runs.folder / "none", "train_inner")] == [80, 80, 80, 60, 80]
    assert any(record["clip"] for record in records(runs.folder / "none", "train_inner"))
    for combination in list_combinations(is_pairwise):
        folder, expected = (
            runs.folder / folder_name(combination),
            runs.folder / ("none" if combination["compile"] else "dropout"),
        )
        assert_same_losses(folder, expected)
        assert_close_state(folder, expected)

    for rank in (0, 1):
        compiled = json.loads((runs.folder / f"compiled{rank}.json").read_text())
        # One for the probe, one for all encoder layers and one for all decoder layers.
        assert compiled["compile"]["graphs"] == 3
        assert all(
            combination["graphs"] <= 3 and not combination["breaks"]
            for combination in compiled.values()
        ), compiled


def test_checkpointing_keeps_less_and_gives_the_same_gradients_with_dropout_on():
    def gradients_and_saved_bytes(checkpoints):
        model = random_model(dropout=0.3, attention_dropout=0.2, activation_dropout=0.1)
        config = ParallelConfig(checkpoint_activations=checkpoints)
        _, gradients = parallelize(model, config, LinkConfig(), CPU, torch.float32, Group())
        saved, batch = [], pack_pairs(*[random_sentences(40, seed=1)] * 2, CPU)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = model(batch).smoothed
        gradients.add(loss, is_last=True)
        return gradients.total, sum(tensor.nbytes for tensor in saved)

    (plain, plain_bytes), (found, found_bytes) = map(gradients_and_saved_bytes, (False, True))
    assert torch.equal(found, plain)
    assert found_bytes < plain_bytes / 4


def test_offloading_leaves_only_the_computing_copy_on_the_device(monkeypatch):
    def set_data(parameter, tensor):  # which torch itself allows for a GPU, but not for meta
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(tensor))

    monkeypatch.setattr(torch.nn.Parameter, "data", property(torch.Tensor.detach, set_data))
    meta = torch.device("meta")
    config = ParallelConfig(cpu_offload=True)
    parameters, gradients = parallelize(
        random_model(), config, LinkConfig(), meta, torch.bfloat16, Group()
    )
    assert (parameters.master.device, parameters.master.dtype) == (CPU, torch.float32)
    assert {(p.device, p.dtype) for p in parameters.model.parameters()} == {(meta, torch.bfloat16)}
    assert gradients.total.device == meta


@pytest.mark.slow
def test_checkpoints_move_between_sharded_replicated_and_one_process_runs(runs, unbroken):
    # Three ranks split no width evenly, and one of them has only dummies to compute.
    three = ("--distributed-world-size", 3, *SHARDED, "--max-update", 0, "--max-epoch", 1)
    runs.alone("--update-freq", 2, "--max-update", 7, save_dir="node0").finish()
    runs.alone(*three, save_dir="node0").finish()
    finish(runs.pair("--max-update", 13))
    finish(runs.pair(*SHARDED, "--max-update", 19))
    runs.alone("--update-freq", 2, *SHARDED, save_dir="node1").finish()
    assert_close_state(runs.folder / "node1", unbroken)
    found, expected = (records(f, "valid")[-1] for f in (runs.folder / "node1", unbroken))
    assert (found["loss"], found["chrf"]) == pytest.approx((expected["loss"], expected["chrf"]))


@pytest.mark.slow
def test_sharding_in_16_bits_skips_an_overflow_and_follows_one_process(runs):
    flags = ("--fp16", "--fp16-init-scale", 4, "--max-update", 9)
    nan = inject(step="nan", at_updates=[3], once=True)
    finish(runs.pair(*flags, *SHARDED, env=(None, nan)))
    (runs.folder / "fault-was-met").unlink()
    runs.alone(*flags, "--update-freq", 2, env=nan).finish()
    assert_same_losses(runs.folder / "node0", runs.folder / "run", tolerance=2e-3)


@pytest.mark.slow
def test_a_sharded_run_falls_back_when_nccl_fails_in_backward(runs, unbroken):
    fault = {
        "failure": "system error",
        "at": "reducescatter",
        "call": 73,
        "works_over_sockets": True,
    }
    nodes = finish(runs.pair(*SHARDED, env=(inject(nccl={}), inject(nccl=fault))))
    assert "NCCL failed on rank 1: NCCL error: unhandled system error" in nodes[0].stdout
    starts = records(runs.folder / "node1", "start")
    assert [start["backend"] for start in starts] == ["nccl", "nccl-socket"]
    assert_close_state(runs.folder / "node1", unbroken)


def test_compile_is_dropped_on_all_nodes_if_one_has_no_compiler(runs, unbroken):
    no_compiler = {"CXX": "/nowhere/c++", "TORCHINDUCTOR_CACHE_DIR": str(runs.folder / "cache")}
    nodes = finish(runs.pair("--compile", env=(inject(compiler="eager"), no_compiler)))
    assert all("without --compile, which fails on rank 1" in node.stdout for node in nodes)
    assert_same_losses(runs.folder / "node0", unbroken, tolerance=0)


@pytest.mark.parametrize(("timeout", "exit_code"), [(4, 4), (7200, 0)])
def test_one_timeout_bounds_fsdps_collectives(runs, timeout, exit_code):
    flags = (*SHARDED, "--max-update", 2, "--max-restarts", 0, "--disable-validation")
    late = inject(pause={"mtdist.training.optim.adam.Adam.step": 12})
    nodes = [
        runs.node(
            0,
            *flags,
            "--distributed-timeout",
            timeout,
            env=inject(step="show timeouts", at_updates=[1]),
        ),
        runs.node(1, *flags, env=late),
    ]
    finish(nodes, exit_code)
    if exit_code:
        assert "rank 1 did not respond" in nodes[0].stderr
    else:  # far beyond torch's own 10 and 30 minutes, in every group that there is
        assert "timeouts: [7200.0]" in nodes[0].stdout
