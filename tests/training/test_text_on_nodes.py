"""These tests train from text on several nodes, each with its own files, cache and save folder."""

import json
import logging
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from mtdist import ClusterError, load_config
from mtdist.cluster.net.rendezvous import announce_preparation
from mtdist.cluster.placement import Placement
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import collect_options
from mtdist.config.sections.cluster import Address
from mtdist.training.from_text.node_config import apply_choices, keep_inheritable
from mtdist.training.from_text.other_nodes import prepare_and_launch
from tests.support.in_process import InProcessRuns
from tests.support.processes import ROOT, free_port
from tests.support.runs import (
    assert_close_state,
    assert_same_state,
    finish,
    inject,
    last_checkpoint,
    without_torch,
)

UPDATES = 6
FLAGS = (
    *("--lang-pairs", "en-xx,en-yy", "--max-update", UPDATES, "--save-interval-updates", 2),
    *("--encoder-embed-dim", 16, "--encoder-layers", 1, "--decoder-layers", 1),
    *("--spm-vocab-size", 400, "--precision", "fp32", "--cpu", "--eval-bleu=false"),
)
HANG = inject(step="hang", at_updates=[3])


class Nodes:
    """This class gives node0 its text as JSON, and every other node the same as aligned files."""

    def __init__(self, folder, toy_text, processes=None):
        self.folder, self.processes, self.port = folder, processes, free_port()
        en, xx = ((toy_text / f"train.{code}").read_text().splitlines() for code in ("en", "xx"))
        rows = [{"en": s, "xx": t, "yy": t[::-1]} for s, t in zip(en, xx, strict=True)]
        self.rows = {"big": rows[:100], "small": rows[100:130], "dev": rows[130:140]}
        for name, chosen in self.rows.items():
            self.write(name, chosen)

    def write(self, name, rows, ranks=(0, 1)):
        for rank in ranks:
            (self.folder / f"text{rank}").mkdir(exist_ok=True)
        if 0 in ranks:
            lines = "".join(f"{json.dumps(row)}\n" for row in rows)
            (self.folder / f"text0/{name}.jsonl").write_text(lines)
        for code in rows[0] if 1 in ranks else ():
            lines = "".join(f"{row[code]}\n" for row in rows)
            (self.folder / f"text1/{name}.{code}").write_text(lines)

    def flags(self, rank, weight=2.5):
        big, small, dev = (f"text1/{n}" if rank else f"text0/{n}.jsonl" for n in self.rows)
        corpora = json.dumps([big, {"path": small, "weight": weight}])
        folders = ("--cache-dir", f"cache{rank}", "--save-dir", f"node{rank}")
        return ("--corpora", corpora, "--valid-file", dev, *folders, *FLAGS)

    def start(self, rank, *flags, weight=2.5, env=None):
        placement = (
            *("--distributed-init-method", f"tcp://127.0.0.1:{self.port}"),
            *("--distributed-world-size", 2, "--distributed-rank", rank),
        )
        return self.processes.mtdist(
            "train", *self.flags(rank, weight), *placement, *flags, env=env
        )

    def join(self, node0):
        token = {"MTDIST_TOKEN": node0.wait_for(r"MTDIST_TOKEN=(\w+) mtdist join")[1]}
        flags = ("--cpu", "--save-dir", "node1", "--cache-dir", "cache1")
        return self.processes.mtdist("join", f"127.0.0.1:{self.port}", *flags, env=token)

    def train_alone(self, *flags):
        return InProcessRuns(self.folder, None).train(*self.flags(0), *flags).finish()

    def wipe(self, rank):
        for name in ("cache", "node"):
            shutil.rmtree(self.folder / f"{name}{rank}")


@pytest.fixture
def nodes(tmp_path, toy_text, processes):
    return Nodes(tmp_path, toy_text, processes)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory, toy_text):
    """Return the save folder of the same run on one rank."""
    nodes = Nodes(tmp_path_factory.mktemp("one-rank"), toy_text)
    nodes.train_alone()
    return nodes.folder / "node0"


def test_two_nodes_train_a_mixture_as_one_rank_does_and_only_node0_prepares_it(nodes, one_rank):
    node1 = nodes.start(1)
    node1.wait_for("waiting for rank 0")
    _, node0 = finish([node1, nodes.start(0)])
    assert_same_state(nodes.folder / "node1", one_rank)
    assert "tokenizing" in node0.stdout
    assert "tokenizing" not in node1.stdout

    (survey,) = (nodes.folder / "cache1/text").glob("survey-*/survey.json")
    assert not any(p.stat().st_mode & 0o077 for p in survey.parents[1].glob("fetched-*"))
    secret = json.loads(survey.read_text())["digest"][:8]
    stored = [last_checkpoint(nodes.folder / f"node{n}").training.options for n in (0, 1)]
    assert stored[0] == stored[1]
    assert stored[1]["choices"]["micro_batches_per_update"] == 2
    assert not any(word in str(stored) for word in ("text0", "text1", "cache0", "cache1", secret))
    written = node0.output + node1.output + (nodes.folder / "node1/config.yaml").read_text()
    assert secret not in written
    sent = [path for path in survey.parents[1].glob("fetched-*/*") if path.is_file()]
    assert "manifest.json" in [path.name for path in sent]
    assert not any(secret.encode() in path.read_bytes() for path in sent)
    assert "text0" not in (nodes.folder / "node1/config.yaml").read_text()


def test_files_are_sent_once_and_not_at_all_into_node0s_own_cache(nodes):
    def count_files_sent(*flags):
        started = [nodes.start(rank, *flags, env=without_torch()) for rank in (0, 1)]
        return finish(started)[0].stdout.count("| sending ")

    assert count_files_sent() > 0
    assert count_files_sent() == 0
    assert count_files_sent("--cache-dir", "cache0") == 0


def test_each_difference_is_shown_on_both_nodes_and_nothing_is_sent(nodes):
    nodes.write("dev", [{**row, "xx": row["xx"] + "!"} for row in nodes.rows["dev"]], ranks=[1])
    other = ("--dropout", 0.25, "--test-file", "text1/small", "--lang-pairs", "xx-en,yy-en")
    for node in finish([nodes.start(0, "--seed", 7), nodes.start(1, *other, weight=3)], 4):
        for difference in (
            "corpora: 100 en-xx pairs",
            "--lang-pairs: ['en-xx', 'en-yy'] on rank 0, ['xx-en', 'yy-en'] on rank 1",
            "weights: 1.0, 2.5 on rank 0, 1.0, 3.0 on rank 1",
            "--valid-file: 20 pairs with checksum",
            "--test-file: none on rank 0, 60 pairs",
            "--seed: 7 on rank 0, not set on rank 1",
            "--dropout: not set on rank 0, 0.25 on rank 1",
        ):
            assert difference in node.stderr
    assert not list(nodes.folder.glob("cache1/text/fetched-*"))


def test_a_node_without_the_text_gets_nothing_until_it_joins_with_the_token(nodes, one_rank):
    node0 = nodes.start(0)
    nodes.write("big", nodes.rows["big"][1:], ranks=[1])
    assert "training data or MTDIST_TOKEN differs" in nodes.start(1).finish(4).stderr
    assert not list(nodes.folder.glob("cache1/text/fetched-*"))
    shutil.rmtree(nodes.folder / "text1")
    assert f"mtdist join 127.0.0.1:{nodes.port}" in nodes.start(1).finish(3).stderr

    finish([nodes.join(node0), node0])
    assert_same_state(nodes.folder / "node1", one_rank)
    stored = [last_checkpoint(nodes.folder / f"node{n}").training.options for n in (0, 1)]
    assert stored[0] == stored[1]


def test_a_node_waits_for_as_long_as_node0_prepares_and_ctrl_c_ends_the_wait(nodes):
    address = Address("127.0.0.1", nodes.port)
    with announce_preparation(address):
        patient, interrupted = (nodes.start(1, "--rendezvous-timeout", 2) for _ in range(2))
        for node in (patient, interrupted):
            node.wait_for(r"waiting for rank 0 at \S+ \(it is preparing the text\)")
        time.sleep(2.5)
        interrupted.popen.send_signal(signal.SIGINT)
        interrupted.finish(130)
        with pytest.raises(ClusterError, match="is taken"), announce_preparation(address):
            pass
    assert "Rank 0 did not answer" in patient.finish(4).stderr


def test_node0_remarks_on_its_files_only_once(tmp_path, nodes, caplog):
    caplog.set_level(logging.INFO)
    corpus = tmp_path / "bare.tsv"
    corpus.write_text("".join(f"{row['en']}\t{row['xx']}\n" for row in nodes.rows["big"]))
    folders = {"cache_dir": tmp_path / "cache", "save_dir": tmp_path / "run"}
    config = load_config(data=corpus, s="en", t="xx", noise_share=0, **folders)
    placement = Placement(2, range(1), 2, Address("127.0.0.1", nodes.port))
    assert prepare_and_launch(config, placement, 0, lambda config, placement, inputs: inputs)
    assert caplog.text.count("has no header") == 1


def test_no_choice_names_a_place_to_read_or_write():
    config = load_config(data="chat.tsv", s="en", t="de")
    planted = {"save_dir": "x", "status_file": "x", "restore_file": "x", "spm_model": ["x"]}
    applied = apply_choices(config, planted | {"max_tokens": 99}, [Path("ids"), Path("run")])
    assert applied.preparation.choices == {"max_tokens": 99}
    options = keep_inheritable(collect_options(TrainConfig)).values()
    assert [option.name for option in options if "Path" in repr(option.field)] == []


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_comes_back_with_an_empty_disk(nodes, one_rank, lost):
    started = [nodes.start(rank, env=HANG if rank == lost else None) for rank in (0, 1)]
    started[lost].wait_for("hanging")
    started[lost].kill()
    nodes.wipe(lost)
    returned, _ = finish([nodes.start(lost), started[1 - lost]])
    assert "@ 2 updates" in returned.stdout
    assert "Preparing the run again" not in returned.stdout
    assert_same_state(nodes.folder / f"node{lost}", one_rank)


@pytest.mark.slow
def test_node0_with_an_empty_disk_returns_to_the_choices_of_the_runs_first_start(nodes):
    nodes.train_alone("--max-update", 2)
    shutil.copytree(nodes.folder / "node0", nodes.folder / "expected", symlinks=True)
    longer = ("--max-update", 40, "--stop-min-lr", 0, "--save-interval-updates", 20)
    nodes.train_alone(*longer, "--save-dir", "expected")  # a first start would warm up for longer

    node0, node1 = nodes.start(0, *longer, env=HANG), nodes.start(1, *longer)
    node0.wait_for("hanging")
    node0.kill()
    nodes.wipe(0)
    node0, _ = finish([nodes.start(0, *longer), node1])
    assert "node0 has come back with other options" in node1.stdout
    assert "chosen at this run's first start" in node0.stdout
    assert_same_state(nodes.folder / "node0", nodes.folder / "expected")


@pytest.mark.slow
def test_a_joined_node_outlasts_a_restart_of_node0_and_its_new_token(nodes, one_rank):
    node0 = nodes.start(0, env=HANG)
    joined = nodes.join(node0)
    node0.wait_for("hanging")
    node0.kill()
    finish([nodes.start(0), joined])
    assert_same_state(nodes.folder / "node1", one_rank)


@pytest.mark.slow
def test_node0_goes_on_alone_with_the_same_updates(nodes, one_rank):
    elastic = ("--min-world-size", 1)
    node0, node1 = nodes.start(0, *elastic), nodes.start(1, *elastic, env=HANG)
    node1.wait_for("hanging")
    node1.kill()
    assert "going on without rank 1" in node0.finish().stdout
    assert_same_state(nodes.folder / "node0", one_rank)


@pytest.mark.slow
def test_a_run_resumes_at_another_world_size(nodes, one_rank):
    finish([nodes.start(0, env=inject(step="sigterm", at_updates=[2])), nodes.start(1)], 143)
    started = [nodes.start(rank, "--distributed-world-size", 3) for rank in range(3)]
    finish(started)
    assert_close_state(nodes.folder / "node2", one_rank)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "slurm", "script"])
def test_each_launcher_trains_from_text_with_one_cache(nodes, one_rank, launcher):
    start, flags = nodes.processes.start, (*nodes.flags(0), "--save-dir", "run")
    if launcher == "torchrun":
        options = ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", nodes.port)
        torchrun = (sys.executable, "-m", "torch.distributed.run", *options)
        started = [start(*torchrun, "-m", "mtdist", "train", *flags)]
    elif launcher == "slurm":
        job = {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "SLURM_NNODES": "1"}
        tasks = [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
        command = ("train", *flags, "--distributed-port", nodes.port)
        started = [nodes.processes.mtdist(*command, env=task) for task in tasks]
    else:
        script, env = ROOT / "scripts/train_multinode.sh", {"MTDIST_PORT": str(nodes.port)}
        started = [start(script, f"node{rank}", *flags, env=env) for rank in (0, 1)]
    assert not any("| sending " in node.stdout for node in finish(started))
    assert_same_state(nodes.folder / "run", one_rank)
