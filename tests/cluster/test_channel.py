"""These tests send chunks of raw bytes through a channel, over loopback."""

import asyncio
import socket

import pytest

from mtdist import ClusterError
from mtdist.cluster.net.channel import Channel, ChannelLostError, ProtocolError
from mtdist.cluster.net.messages import MAX_CHUNK_BYTES, ChunkHeader, Exit, Heartbeat, encode

HEARTBEAT = encode(Heartbeat())


def run_with_peer(scenario, peer_timeout=60):
    """Call `scenario` with a channel, and with the plain socket at its other end."""

    async def run():
        with socket.create_server(("127.0.0.1", 0)) as server:
            own = socket.create_connection(server.getsockname(), timeout=60)
            peer = server.accept()[0]
        peer.settimeout(60)
        channel = await Channel.from_socket(own, peer_timeout)
        try:
            async with asyncio.timeout(60):
                return await scenario(channel, peer)
        finally:
            peer.close()
            await channel.close()

    return asyncio.run(run())


def receive_chunks(wire, count=1, *, hangs_up=False, peer_timeout=60):
    async def scenario(channel, peer):
        peer.sendall(wire)
        if hangs_up:
            peer.shutdown(socket.SHUT_WR)
        return [await channel.receive_chunk() for _ in range(count)]

    return run_with_peer(scenario, peer_timeout)


def test_a_chunk_is_a_short_header_and_the_bytes_themselves():
    data = bytes(range(256)) * 4

    async def scenario(channel, peer):
        await channel.send_chunk(data)
        await channel.close()
        return peer.makefile("rb").read()

    assert run_with_peer(scenario).replace(HEARTBEAT, b"") == (
        b'{"kind":"chunk","size":1024}\n' + data
    )


def test_heartbeats_pass_between_chunks_and_bytes_that_look_like_messages_stay_bytes():
    chunks = [HEARTBEAT, b"\n\xff\0", encode(Exit(exit_code=1)), b"x" * MAX_CHUNK_BYTES]
    wire = HEARTBEAT.join(encode(ChunkHeader(size=len(data))) + data for data in chunks)
    assert receive_chunks(wire, len(chunks)) == chunks


@pytest.mark.parametrize("size", [-1, 0, MAX_CHUNK_BYTES + 1, 2**62])
def test_a_size_out_of_bounds_is_refused(size):
    with pytest.raises(ProtocolError):
        receive_chunks(b'{"kind":"chunk","size":%d}\n' % size, hangs_up=True)


def test_a_chunk_that_is_cut_off_is_not_returned():
    with pytest.raises(ChannelLostError, match="the connection closed"):
        receive_chunks(encode(ChunkHeader(size=9)) + b"half", hangs_up=True)


def test_a_peer_that_goes_silent_within_a_chunk_is_lost():
    with pytest.raises(ChannelLostError, match="silent for"):
        receive_chunks(encode(ChunkHeader(size=9)) + b"half", peer_timeout=0.2)


def test_an_error_in_place_of_a_chunk_is_raised():
    with pytest.raises(ClusterError, match="the file has changed"):
        receive_chunks(encode(Exit(exit_code=4, reason="the file has changed")))


def test_a_peer_that_is_still_writing_gets_the_last_message():
    async def scenario(channel, peer):
        async def refuse():
            channel.send(Exit(exit_code=4, reason="no"))
            await channel.wait_for_hang_up()
            await channel.close()

        def write_and_then_read():
            with peer, peer.makefile("rb") as file:
                peer.sendall(HEARTBEAT * 500_000)  # more than the kernel buffers
                return file.read()

        return (await asyncio.gather(refuse(), asyncio.to_thread(write_and_then_read)))[1]

    assert run_with_peer(scenario).endswith(encode(Exit(exit_code=4, reason="no")))


def test_a_peer_that_stops_reading_is_lost():
    async def scenario(channel, _):
        for _ in range(2**28 // MAX_CHUNK_BYTES):  # far more than the kernel buffers
            await channel.send_chunk(bytes(MAX_CHUNK_BYTES))

    with pytest.raises(ChannelLostError, match="it stopped reading"):
        run_with_peer(scenario, peer_timeout=0.2)
