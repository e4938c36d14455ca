"""These tests run `mtdist join`, and check who may take part in a job."""

import hashlib
import json
import os
import signal
import socket
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from mtdist import load_config
from mtdist.cluster.net import handshake, messages
from mtdist.config.sections.corpora import CacheConfig
from mtdist.data.cache import Cache
from mtdist.training.data import TrainingData
from mtdist.training.from_text.other_nodes import make_folder_for_copies
from tests.support.processes import wait_until
from tests.support.runs import RECIPE, assert_same_state, finish, inject, records

ONE_UPDATE = ("--max-update", 1, "--disable-validation")
TOKEN = {"MTDIST_TOKEN": "open sesame"}


def join(runs, name="joined", env=TOKEN):
    flags = ("--cpu", "--save-dir", name, "--cache-dir", "cache")
    return runs.processes.mtdist("join", f"127.0.0.1:{runs.port}", *flags, env=env)


def token_shown_by(node0, runs):
    command = rf"run: MTDIST_TOKEN=(\w+) mtdist join 127.0.0.1:{runs.port}\n"
    return {"MTDIST_TOKEN": node0.wait_for(command)[1]}


def test_the_command_that_node0_shows_trains_and_caches_the_data_privately(runs, unbroken):
    (cache := runs.folder / "cache" / "text").mkdir(parents=True, mode=0o755)
    node0 = runs.node(0, "--max-update", 8)
    joined, _ = finish([join(runs, env=token_shown_by(node0, runs)), node0])
    assert "0 of 12 files are cached" in joined.stdout
    assert "(100%" in joined.stdout
    (folder,) = cache.iterdir()
    assert not any(path.stat().st_mode & 0o077 for path in (cache, folder, *folder.glob("[!.]*")))

    (folder / "train.en-xx.en.bin").write_bytes(b"spoilt")
    joined, node0 = finish([join(runs), runs.node(0, env=TOKEN)])
    assert "11 of 12 files are cached" in joined.stdout
    assert node0.stdout.count("| sending ") == 1
    assert_same_state(runs.folder / "joined", unbroken)


def test_each_joining_node_gets_its_own_rank_until_the_job_is_full(runs):
    node0 = runs.node(0, "--distributed-world-size", 3, "--max-update", 0, env=TOKEN)
    nodes = [join(runs, name) for name in "ab"]
    assert {node.wait_for(r"joining as rank (\d)")[1] for node in nodes} == {"1", "2"}
    assert "The job has all its ranks" in join(runs, "c").finish(4).stderr
    node0.wait_for("train_inner")
    (copy,) = runs.folder.glob("cache/text/fetched-*")
    os.utime(copy, (0, 0))
    Cache(runs.folder / "cache").prune()
    assert copy.exists(), "a long run still needs it"
    node0.popen.terminate()
    finish([node0, *nodes], 143)


@pytest.mark.slow
def test_a_joined_node_outlasts_a_restart_of_node0_and_its_new_token(runs, unbroken):
    node0 = runs.node(0, env=inject(step="hang", at_updates=[12]))
    joined = join(runs, env=token_shown_by(node0, runs))
    node0.wait_for("hanging")
    node0.kill()
    finish([runs.node(0), joined])
    assert_same_state(runs.folder / "joined", unbroken)


def test_only_ranks_that_know_the_token_are_admitted(runs):
    wrong = {"MTDIST_TOKEN": "open barley"}
    node0 = runs.node(0, *ONE_UPDATE, env=TOKEN)
    refused = [runs.node(1, *ONE_UPDATE), join(runs, env=wrong)]
    assert all("MTDIST_TOKEN differs" in node.stderr for node in finish(refused, 4))
    assert "needs node0's MTDIST_TOKEN" in join(runs, env={}).finish(4).stderr
    assert not (runs.folder / "cache").exists()
    finish([node0, join(runs)])
    assert node0.stdout.count("turned away") == 2
    written = (path.read_bytes() for path in runs.folder.rglob("*") if path.is_file())
    assert not any(b"sesame" in content for content in written)


def test_other_data_is_turned_away_and_the_datas_digest_is_written_nowhere(runs):
    node0 = runs.node(0, *ONE_UPDATE)
    other = runs.node(1, *ONE_UPDATE, "--train-subset", "test").finish(4)
    assert "training data or MTDIST_TOKEN differs" in other.stderr
    assert "checksum" not in other.output
    finish([node0, runs.node(1, *ONE_UPDATE)])
    digest = TrainingData(load_config(RECIPE, data=runs.data)).summarize(with_digest=True).digest
    written = b"".join(path.read_bytes() for path in runs.folder.rglob("*") if path.is_file())
    for secret in digest:
        assert secret not in written
        assert secret.hex()[:16].encode() not in written


def test_everything_listens_on_the_rendezvous_address_only(runs):
    node0, _ = runs.pair(env=(inject(step="hang", at_updates=[1]), None))
    node0.wait_for("hanging")
    processes = [psutil.Process(node0.popen.pid), *node0.children()]
    listeners = [c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert len(listeners) >= 2, "the coordinator and the store"
    assert {listener.ip for listener in listeners} == {"127.0.0.1"}


def test_an_endless_message_ends_its_connection_and_nothing_else(runs):
    node0 = runs.node(0, *ONE_UPDATE)
    node0.wait_for("waiting for rank 1")
    with socket.create_connection(("127.0.0.1", runs.port), timeout=60) as client:
        with suppress(ConnectionError):
            client.sendall(b"[" * 4 * messages.MAX_MESSAGE_BYTES)
        node0.wait_for("turned away")
    finish([node0, runs.node(1, *ONE_UPDATE)])


@contextmanager
def mock_node0(runs, offer, content=b"", knows_token=True):
    """Speak the protocol as far as the offer, and answer every fetch with `content`."""

    def serve(server):
        with (
            suppress(OSError),
            server.accept()[0] as connection,
            connection.makefile("rb") as lines,
        ):
            server.close()
            mine = messages.Greeting(nonce="0")
            for message in map(messages.decode, lines):
                match message:
                    case messages.Greeting():
                        label = "node0" if knows_token else "wrong"
                        replies = [
                            mine,
                            handshake._make_proof([b"open sesame"], label, message, mine),
                        ]
                    case messages.Endpoint():  # its own listener will do for the path check
                        replies = [message, messages.PathResult(fault=None)]
                    case messages.JoinRequest():
                        connection.sendall(messages.encode(messages.Offer(options={}, folders=1)))
                        connection.sendall(
                            json.dumps({"kind": "listing", **offer}).encode() + b"\n"
                        )
                        replies = []
                    case messages.Fetch():
                        header = messages.ChunkHeader(size=len(content))
                        connection.sendall(messages.encode(header) + content)
                        replies = []
                    case messages.RankRequest():
                        replies = [messages.RankGrant(first_rank=1, count=1)]
                    case _:
                        replies = []
                connection.sendall(b"".join(map(messages.encode, replies)))

    with socket.create_server(("127.0.0.1", runs.port)) as server:
        server.settimeout(60)
        thread = threading.Thread(target=serve, args=[server], daemon=True)
        thread.start()
        yield
        thread.join(60)


def offered(name, content=b"data", size=None):
    digest = hashlib.sha256(content).hexdigest()
    return {
        "files": [{"name": name, "size": size or len(content), "sha256": digest}],
    }


def written_files(runs):
    bookkeeping = ("process", ".lock", ".sizes")
    return [p for p in runs.folder.rglob("*") if p.is_file() and not p.name.startswith(bookkeeping)]


@pytest.mark.parametrize("name", ["../../outside", "{folder}/outside", "..", "a\\..\\b"])
def test_a_file_name_cannot_leave_the_cache(runs, name):
    with mock_node0(runs, offered(name.format(folder=runs.folder)), b"data"):
        assert "does not speak mtdist's protocol" in join(runs).finish(4).stderr
    assert written_files(runs) == []


@pytest.mark.parametrize(
    ("offer", "message"),
    [(offered("file"), "fails its checksum"), (offered("file", size=2**62), "MB free")],
)
def test_a_file_that_is_not_as_offered_is_not_kept(runs, offer, message):
    with mock_node0(runs, offer, b"not the data"):
        assert message in join(runs).finish(3).stderr
    assert written_files(runs) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_download_and_leaves_no_part_of_a_file(runs, number):
    with mock_node0(runs, offered("file", size=100), b"its start"):
        node = join(runs)
        wait_until(lambda: written_files(runs), lambda: node.output)
        node.popen.send_signal(number)
        node.finish(128 + number)
    assert written_files(runs) == []


def test_copies_that_have_long_been_unused_are_deleted(tmp_path):
    config = CacheConfig(cache_dir=tmp_path)
    unused, used = (make_folder_for_copies(config, key) for key in ("unused", "used"))
    for folder in (unused, used):
        (folder / "file").touch()
        os.utime(folder, (0, 0))
    assert (make_folder_for_copies(config, "used") / "file").exists()
    assert not unused.exists()


def test_a_node0_that_cannot_prove_itself_is_left(runs):
    with mock_node0(runs, offered("file"), knows_token=False):
        assert "MTDIST_TOKEN differs from rank 0's" in join(runs).finish(4).stderr


def test_node0_has_no_say_in_where_a_joining_node_writes(runs):
    node0 = runs.node(0, *ONE_UPDATE, "--log-format", "json", save_dir="first", env=TOKEN)
    finish([node0, join(runs)])
    config = load_config(runs.folder / "joined" / "config.yaml")
    assert (str(config.checkpoints.save_dir), config.data_bin.data.parts[0]) == ("joined", "cache")
    assert config.log.log_format == "json"
    assert len(records(runs.folder / "first", "start")) == 1
