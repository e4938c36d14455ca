"""These tests fine-tune a tiny Whisper on several ranks, each with its own copy of the clips."""

import pytest
import soundfile

from tests.support.notebook import run_cells
from tests.support.processes import free_port
from tests.support.runs import assert_close_state, assert_same_state, finish, inject
from tests.support.speech import make_tone, write_clips

OPTIONS = {"source_lang": "audio", "target_lang": "de", "precision": "fp32", "cpu": True}
OPTIONS |= {"max_update": 4, "save_interval_updates": 2, "validate_interval": 100, "valid_size": 2}
OPTIONS |= {"max_target_positions": 10, "adam_eps": 1e-3}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


@pytest.fixture
def start_node(processes, tiny_model, tmp_path):
    def start(rank, env=None):
        address = ("--distributed-init-method", f"tcp://{start.address}")
        place = ("--distributed-world-size", 2, "--distributed-rank", rank)
        folders = ("--save-dir", f"node{rank}", "--cache-dir", f"cache{rank}")
        model = ("--finetune-from-model", "no/such" if rank else tiny_model("whisper"))
        return processes.mtdist(
            "train", f"data{rank}/clips.tsv", *FLAGS, *address, *place, *folders, *model, env=env
        )

    start.address = f"127.0.0.1:{free_port()}"
    for rank in (0, 1):
        write_clips(tmp_path / f"data{rank}")
    return start


@pytest.fixture
def train_alone(in_process, tiny_model, tmp_path):
    def train():
        base = ("--finetune-from-model", tiny_model("whisper"), "--save-dir", "alone")
        in_process.train(write_clips(tmp_path / "data"), *FLAGS, *base).finish()
        return tmp_path / "alone"

    return train


def test_nodes_compare_their_clips_and_send_none_that_both_have(start_node, train_alone, tmp_path):
    node0 = start_node(0)
    soundfile.write(clip := tmp_path / "data1/clips/3.wav", make_tone(50), 16_000)
    assert "training data or MTDIST_TOKEN differs" in start_node(1).finish(4).stderr
    clip.write_bytes((tmp_path / "data0/clips/3.wav").read_bytes())
    node1, alone = start_node(1), train_alone()
    finish([node1, node0])
    assert "of 16 files" not in node1.output
    assert_same_state(tmp_path / "node0", tmp_path / "node1")
    assert_close_state(tmp_path / "node0", alone)


@pytest.mark.slow
def test_a_joined_node_fetches_the_clips_and_a_killed_worker_recovers(
    start_node, processes, train_alone, tmp_path
):
    token = {"MTDIST_TOKEN": "sesame"}
    node0 = start_node(0, token | inject(step="kill", at_updates=[3], once=True))
    folders = ("--save-dir", "node1", "--cache-dir", "cache1", "--cpu")
    joined = processes.mtdist("join", start_node.address, *folders, env=token)
    finish([joined, node0])
    assert "0 of 16 files are cached" in joined.output
    assert "@ 2 updates" in joined.output
    assert_close_state(tmp_path / "node1", train_alone())


@pytest.mark.slow
def test_a_notebook_starts_two_sharded_ranks_that_equal_one(train_alone, tiny_model, tmp_path):
    alone, sharded = train_alone(), {"distributed_world_size": 2, "ddp_backend": "fully_sharded"}
    paths = {"data": tmp_path / "data/clips.tsv", "save_dir": tmp_path / "run"}
    paths["finetune_from_model"] = tiny_model("whisper")
    options = OPTIONS | sharded | {name: str(path) for name, path in paths.items()}
    run_cells([f"import mtdist\nmtdist.train(mtdist.load_config(**{options!r}))"], tmp_path)
    assert_close_state(tmp_path / "run", alone)
