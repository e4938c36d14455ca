"""These tests check how node0 treats peers with and without its secret, over real sockets."""

import asyncio
import fcntl
import hmac
import json
import logging
import random
import re
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import pytest

from mtdist import ClusterError, DataError
from mtdist.cluster.coordinator import connection_limits, membership
from mtdist.cluster.coordinator.acceptor import ConnectionAcceptor
from mtdist.cluster.coordinator.membership import Membership
from mtdist.cluster.job import Job, JoinData, TextInputs
from mtdist.cluster.net import handshake, messages
from mtdist.cluster.net.channel import Channel
from mtdist.cluster.net.handshake import Credentials
from mtdist.cluster.net.messages import DataRequest, Exit, Hello, JoinRequest, Offer
from mtdist.cluster.net.rendezvous import connect_to_node0
from mtdist.cluster.placement import Placement
from mtdist.cluster.supervisor import download
from mtdist.cluster.supervisor.join_client import request_join
from mtdist.config.sections.cluster import Address, ClusterConfig
from mtdist.config.sections.corpora import CacheConfig
from mtdist.training.from_text.other_nodes import make_folder_for_copies

DIGEST = (b"the digest of the text", b"the digest of the ids")
CONFIG = ClusterConfig(rendezvous_timeout=60, peer_timeout=60)
INPUTS = TextInputs({"--valid-file": "40 pairs"}, DIGEST[0], "the hash of all the text")
CHUNK = messages.MAX_CHUNK_BYTES
FORGERY = "\x1b[31mred\x9b0m\r\nFORGED\u2028LINE"


class Node0:
    """This node0 accepts connections, but runs no worker."""

    def __init__(self, port):
        self.address = Address("127.0.0.1", port)
        placement = Placement(2, range(1), 2, self.address)
        join_data = JoinData({}, [[]], inputs=INPUTS)
        self.job = Job("job", CONFIG, CONFIG, placement, data_digest=DIGEST, join_data=join_data)
        self.membership = Membership(self.job)
        self.acceptor = ConnectionAcceptor(self.job, self.membership)

    async def ask(self, credentials, request):
        channel = await connect_to_node0(self.address, CONFIG, credentials, is_returning=True)
        try:
            channel.send(request)
            return await channel.receive()
        finally:
            await channel.close()

    async def join(self, cache_dir):
        make_folder = partial(make_folder_for_copies, CacheConfig(cache_dir=cache_dir))
        return await asyncio.to_thread(request_join, self.address, CONFIG, make_folder, 1)

    async def send_bytes(self, data):
        """Send `data`, and return all that node0 answers before it closes the connection."""
        reader, writer = await asyncio.open_connection(*self.address)
        writer.write(data)
        with closing(writer), suppress(ConnectionError):
            return await reader.read()
        return b""

    async def has_failed(self):
        try:
            return await self.membership.wait_until(lambda: False, timeout=0)
        except ClusterError:
            return True


@asynccontextmanager
async def listening():
    def accept(reader, writer):
        node0.acceptor.accept(Channel(reader, writer, CONFIG.peer_timeout))

    async with asyncio.timeout(60), await asyncio.start_server(accept, "127.0.0.1") as server:
        node0 = Node0(server.sockets[0].getsockname()[1])
        yield node0


def against_node0(scenario):
    async def run():
        async with listening() as node0:
            return await scenario(node0)

    return asyncio.run(run())


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("MTDIST_TOKEN", raising=False)


@pytest.mark.parametrize(
    ("token", "credentials", "message"),
    [
        ("", Credentials(None, ""), "runs another command"),
        ("", Credentials([b"other data"], ""), "training data or MTDIST_TOKEN differs"),
        ("", Credentials(None, "a guess"), "MTDIST_TOKEN differs"),
        ("sesame", Credentials(DIGEST, ""), "training data or MTDIST_TOKEN differs"),
        ("sesame", Credentials(DIGEST, "barley"), "MTDIST_TOKEN differs"),
    ],
)
def test_a_peer_without_the_secret_gets_nothing_and_stops_nothing(
    monkeypatch, token, credentials, message
):
    monkeypatch.setenv("MTDIST_TOKEN", token)

    async def scenario(node0):
        with pytest.raises(ClusterError, match=message):
            await node0.ask(credentials, Hello(rank=1, identity={}))
        assert not node0.membership.members
        assert not await node0.has_failed()

    against_node0(scenario)


@pytest.mark.parametrize(
    ("token", "credentials"),
    [
        ("", Credentials(DIGEST, "")),
        ("", Credentials([DIGEST[0], b"other ids"], "")),
        ("", Credentials([b"other text", DIGEST[1]], "")),
        ("sesame\r\n", Credentials([b"other data"], "sesame")),
    ],
)
def test_a_peer_with_the_secret_is_told_how_it_differs(monkeypatch, token, credentials):
    monkeypatch.setenv("MTDIST_TOKEN", token)

    async def scenario(node0):
        hello = Hello(rank=1, identity=node0.job.identity | {"--max-restarts": "9"})
        assert "3 on rank 0, 9 on rank 1" in (await node0.ask(credentials, hello)).reason
        assert await node0.has_failed()

    against_node0(scenario)


def test_the_data_is_handed_only_to_the_token_that_node0_shows():
    async def scenario(node0):
        request = JoinRequest(version=node0.job.identity["mtdist version"])
        refusal = await node0.ask(Credentials(DIGEST, ""), request)
        assert "needs node0's MTDIST_TOKEN" in refusal.reason
        token = re.search(r"MTDIST_TOKEN=(\w{32}) mtdist join", node0.job.explain_how_to_join())[1]
        assert isinstance(await node0.ask(Credentials(None, token), request), Offer)
        assert token not in node0.job.explain_how_to_start(1) + repr(node0.job)
        return token

    assert against_node0(scenario) != against_node0(scenario)


@pytest.mark.parametrize(
    ("facts", "proof", "reason"),
    [
        ({"--valid-file": "none"}, INPUTS.proof, "40 pairs on rank 0, none on rank 1"),
        ({}, "a güess", "does not hold all of rank 0's text"),
    ],
)
def test_the_training_text_alone_fetches_no_validation_text(facts, proof, reason):
    async def scenario(node0):
        request = DataRequest(rank=1, identity=INPUTS.identity, proof=INPUTS.proof)
        assert isinstance(await node0.ask(Credentials(DIGEST, ""), request), Offer)
        request = DataRequest(rank=1, identity=INPUTS.identity | facts, proof=proof)
        return (await node0.ask(Credentials(DIGEST, ""), request)).reason

    refusal = against_node0(scenario)
    assert reason in refusal
    assert INPUTS.proof not in refusal


def test_a_folder_of_more_files_than_one_message_can_list_arrives_whole(monkeypatch, tmp_path):
    monkeypatch.setenv("MTDIST_TOKEN", "sesame")
    paths = [tmp_path / f"{number:0200}" for number in range(4 * 64)]
    for path in paths:
        path.touch()

    async def scenario(node0):
        node0.job.join_data.folders[0].extend(paths)
        return (await node0.join(tmp_path)).folders[0]

    assert len(list(against_node0(scenario).glob("0*"))) == len(paths)


def test_a_launcher_that_never_ends_its_turn_to_download_holds_nobody_up(monkeypatch, tmp_path):
    monkeypatch.setenv("MTDIST_TOKEN", "sesame")
    monkeypatch.setattr(download, "_MAX_WAIT_SECONDS", 0.2)
    folder = make_folder_for_copies(CacheConfig(cache_dir=tmp_path), key="")
    with (folder / ".lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert against_node0(lambda node0: node0.join(tmp_path)).folders == [folder]


def test_a_join_that_failed_can_be_repeated_although_its_rank_is_still_reserved(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("MTDIST_TOKEN", "sesame")
    monkeypatch.setattr(membership, "_RESERVATION_SECONDS", 1)

    async def scenario(node0):
        return [(await node0.join(tmp_path)).grant for _ in range(2)]

    assert [grant.first_rank for grant in against_node0(scenario)] == [1, 1]


def test_a_joining_node_is_told_that_node0s_files_are_gone(monkeypatch, tmp_path):
    monkeypatch.setenv("MTDIST_TOKEN", "sesame")

    async def scenario(node0):
        node0.job.join_data.folders[0].append(tmp_path / "train.bin")
        await node0.join(tmp_path)

    with pytest.raises(ClusterError, match=r"node0 cannot read its data: .*train\.bin"):
        against_node0(scenario)


def join_twice(folder, contents, change):
    """Join with one cache, call `change` with node0's first file, and join with an empty cache."""
    paths = [folder / f"file{number}" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)

    async def scenario(node0):
        node0.job.join_data.folders[0].extend(paths)
        (copy,) = (await node0.join(folder / "first")).folders
        assert [(copy / path.name).read_bytes() for path in paths] == contents
        change(paths[0])
        await node0.join(folder / "second")

    against_node0(scenario)


@pytest.mark.parametrize(
    ("size", "error", "message"),
    [
        (2 * CHUNK - 1, ClusterError, "file0 has changed on node0"),
        (2 * CHUNK, DataError, "file0 fails its checksum"),
        (4 * CHUNK, ClusterError, "file0 has changed on node0"),
    ],
)
def test_files_arrive_whole_and_one_that_changes_on_node0_is_named(
    monkeypatch, tmp_path, size, error, message
):
    monkeypatch.setenv("MTDIST_TOKEN", "sesame")
    monkeypatch.setattr(membership, "_RESERVATION_SECONDS", 0)
    contents = [random.Random(n).randbytes(n) for n in (2 * CHUNK, 0, CHUNK + 1, 1)]
    changed = (contents[0] * 2)[:size] if size != len(contents[0]) else bytes(size)
    with pytest.raises(error, match=message):
        join_twice(tmp_path, contents, lambda path: path.write_bytes(changed))


@pytest.mark.parametrize("greets", [False, True])
def test_a_peer_that_skips_the_proof_gets_no_file(tmp_path, greets):
    (tmp_path / "train.bin").write_bytes(b"private text")

    async def scenario(node0):
        node0.job.join_data.folders[0].append(tmp_path / "train.bin")
        sent = [messages.Greeting(nonce="0", is_returning=True)] * greets
        sent += [JoinRequest(version=node0.job.identity["mtdist version"])]
        sent += [messages.Fetch(name="train.bin")]
        return await node0.send_bytes(b"".join(map(messages.encode, sent)))

    kinds = {json.loads(line)["kind"] for line in against_node0(scenario).splitlines()}
    assert kinds - {"heartbeat"} == ({"greeting"} if greets else set())


@pytest.mark.parametrize(
    ("token", "request_line", "reason"),
    [
        ("", "", "or it runs another version of mtdist"),
        ("sesame", '{"kind":"join","version":"0.1.0"}', "the joining node has 0.1.0"),
        (
            "sesame",
            '{"kind":"hello","rank":1,"identity":{"mtdist version":"0.1.0"}}',
            "on rank 0, 0.1.0 on rank 1",
        ),
    ],
)
def test_a_node_of_the_first_release_is_told_about_the_versions(
    monkeypatch, token, request_line, reason
):
    monkeypatch.setenv("MTDIST_TOKEN", token)

    async def scenario(node0):
        """Send the lines that mtdist 0.1.0 sends, and return the reason in node0's last one."""
        reader, writer = await asyncio.open_connection(*node0.address)
        with closing(writer):
            writer.write(b'{"kind":"greeting","nonce":"0","is_returning":true}\n')
            async for line in reader:
                match json.loads(line):
                    case {"kind": "greeting", "nonce": nonce}:
                        signed = f"mtdist newcomer 0 {nonce}".encode()
                        digest = hmac.digest(token.encode(), signed, "sha256").hex()
                        writer.write(f'{{"kind":"proof","digest":"{digest}"}}\n'.encode())
                    case {"kind": "proof"}:
                        writer.write(f"{request_line}\n".encode())
                    case {"kind": "exit", "reason": text}:
                        return text
        return ""

    assert reason in against_node0(scenario)


def test_an_unauthenticated_peers_text_stays_out_of_the_log(caplog):
    words = {"kind": "exit", "exit_code": 1, "reason": FORGERY}
    greeting = messages.encode(messages.Greeting(nonce="FORGED"))

    async def scenario(node0):
        for opening in (b"", greeting):
            await node0.send_bytes(opening + json.dumps(words).encode() + b"\n")

    against_node0(scenario)
    assert caplog.messages == ["turned away 127.0.0.1: it does not speak mtdist's protocol"] * 2


@pytest.mark.parametrize("greets", [False, True])
def test_the_text_of_a_false_node0_stays_out_of_the_terminal(greets):
    async def impostor(reader, writer):
        replies = [messages.Greeting(nonce="0")] * greets + [Exit(exit_code=1, reason=FORGERY)]
        writer.write(b"".join(map(messages.encode, replies)))
        await reader.read()
        writer.close()

    async def run():
        async with asyncio.timeout(60), await asyncio.start_server(impostor, "127.0.0.1") as server:
            await connect_to_node0(
                Address(*server.sockets[0].getsockname()), CONFIG, Credentials(DIGEST)
            )

    with pytest.raises(ClusterError, match="rank 0") as refusal:
        asyncio.run(run())
    assert "FORGED" not in str(refusal.value)


def test_a_members_text_cannot_control_a_terminal():
    sent = {"kind": "hello", "rank": 1, "identity": {FORGERY: FORGERY}}
    escaped = r"\x1b[31mred\x9b0m\r\nFORGED\u2028LINE"
    assert messages.decode(json.dumps(sent).encode()).identity == {escaped: escaped}
    sent = {"kind": "ended", "cause": "error", "detail": "größe\n\x1b[2J"}
    assert messages.decode(json.dumps(sent).encode()).detail == "größe\n\\x1b[2J"


def test_idle_connections_are_bounded_and_crowd_out_neither_a_node_nor_the_log(caplog):
    limit = connection_limits.MAX_UNAUTHENTICATED_CONNECTIONS

    async def scenario(node0):
        slow = await asyncio.open_connection(*node0.address, local_addr=("127.0.0.2", 0))
        idle = [await asyncio.open_connection(*node0.address) for _ in range(3 * limit)]
        for reader, _ in idle[: 2 * limit]:
            await reader.read()  # until node0 hangs up
        channel = Channel(*slow, CONFIG.peer_timeout)
        await handshake.authenticate_to_node0(channel, Credentials(DIGEST), is_returning=True)
        with pytest.raises(ClusterError):
            await node0.ask(Credentials([b"other data"]), Hello(rank=1, identity={}))
        lines = list(caplog.messages)
        for _, writer in [slow, *idle]:
            writer.close()
        return lines

    with caplog.at_level(logging.WARNING):
        *noise, last = against_node0(scenario)
    assert len(noise) == connection_limits.MAX_LINES_PER_CAUSE
    assert "its training data or its MTDIST_TOKEN differs" in last
