"""These tests fine-tune on two nodes, of which only node0 has the model."""

import json
import shutil
import sys

import pytest

from tests.support.pretrained import FAMILIES
from tests.support.processes import free_port
from tests.support.runs import (
    assert_close_state,
    assert_same_losses,
    assert_same_state,
    finish,
    inject,
)
from tests.training.parallel.combinations_worker import (
    PAIRWISE_VARIABLE,
    folder_name,
    list_combinations,
)

FLAGS = (
    *("-s", "en", "-t", "de", "--precision", "fp32", "--cpu", "--valid-size", 8),
    *("--max-tokens", 256, "--micro-batches-per-update", 2, "--max-target-positions", 40),
    *("--max-update", 4, "--save-interval-updates", 2, "--validate-interval", 100),
    *("--adam-eps", 1e-3),  # a key's bias has no gradient but noise, which Adam would amplify
)
SHARDED = ("--ddp-backend", "fully_sharded")


@pytest.fixture
def start_nodes(processes, corpus):
    def start(model, *flags, env=(None, None)):
        address = ("--distributed-init-method", f"tcp://127.0.0.1:{free_port()}")
        return [
            processes.mtdist(
                *("train", corpus, *FLAGS, *flags, *address, "--distributed-world-size", 2),
                *("--distributed-rank", rank, "--save-dir", f"node{rank}"),
                *(
                    "--cache-dir",
                    f"cache{rank}",
                    "--finetune-from-model",
                    "no/such" if rank else model,
                ),
                env=env[rank],
            )
            for rank in (0, 1)
        ]

    return start


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("t5", ("--lora-rank", 2, "--checkpoint-activations", *SHARDED)),
        *(pytest.param(family, (), marks=pytest.mark.slow) for family in FAMILIES),
        *(
            pytest.param(family, (*flags, *SHARDED), marks=pytest.mark.slow)
            for family, flags in [
                ("flan", ()),
                ("gemma3", ()),
                ("marian", ()),
                ("nllb", ("--freeze", "embeddings")),
            ]
        ),
    ],
)
def test_two_ranks_equal_one(family, flags, start_nodes, in_process, corpus, tiny_model, tmp_path):
    nodes = start_nodes(tiny_model(family), *flags)
    base = ("--finetune-from-model", tiny_model(family))
    in_process.train(corpus, *FLAGS, *flags, *base, "--save-dir", "alone").finish()
    finish(nodes)
    assert_same_state(tmp_path / "node0", tmp_path / "node1")
    assert_close_state(tmp_path / "node0", tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("compiler", "lora_rank"), [("aot_eager", 0), ("inductor", 2)])
def test_a_decoder_only_model_gives_one_processs_losses_in_any_mix(
    compiler, lora_rank, processes, in_process, corpus, tiny_model, tmp_path
):
    env = inject(compiler=compiler) | {PAIRWISE_VARIABLE: "1" * bool(lora_rank)}
    run = (corpus, *FLAGS, "--finetune-from-model", tiny_model("llama"), "--log-interval", 1)
    run += ("--lora-rank", lora_rank, "--eval-bleu-args", '{"beam": 1, "max_len_b": 3}')
    program = (sys.executable, "-m", "tests.training.parallel.combinations_worker")
    workers = processes.start(*program, *run, "--distributed-world-size", 2, env=env)
    in_process.train(*run, "--save-dir", "alone").finish()
    assert "without --compile" not in workers.finish(seconds=1000).stdout
    for combination in list_combinations(bool(lora_rank)):
        assert_same_losses(tmp_path / folder_name(combination), tmp_path / "alone")
        assert_close_state(tmp_path / folder_name(combination), tmp_path / "alone")
    # Besides the probe, there is one graph. With LoRA, the first layer's input needs no gradient.
    compiled = json.loads((tmp_path / "compiled0.json").read_text())
    assert compiled["compile"] == {"graphs": 2 + bool(lora_rank), "breaks": []}


@pytest.mark.slow
def test_a_node_that_has_lost_its_base_gets_it_again(start_nodes, tiny_model, tmp_path):
    flags = ("--lora-rank", 2, "--eval-bleu=false", "--lr-scheduler", "fixed")
    finish(start_nodes(tiny_model("marian"), *flags))
    (base,) = (tmp_path / "node0").glob("base.*")
    base.write_bytes(base.read_bytes()[:-1] + b"?")
    first, _ = nodes = start_nodes(tiny_model("marian"), *flags, "--max-update", 6)
    finish(nodes)
    assert f"sending {base.stem} (the frozen weights" in first.output
    assert_same_state(tmp_path / "node0", tmp_path / "node1")

    shutil.rmtree(tmp_path / "node1")
    crash = inject(step="kill", at_updates=[7], once=True)
    finish(start_nodes(tiny_model("marian"), *flags, "--max-update", 8, env=(None, crash)))
    assert_same_state(tmp_path / "node0", tmp_path / "node1")
