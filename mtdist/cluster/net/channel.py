"""This module carries messages over a TCP connection, and notices a peer that goes silent."""

import asyncio
import socket
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar, overload

from mtdist.cluster.net.messages import (
    MAX_MESSAGE_BYTES,
    ChunkHeader,
    Exit,
    Heartbeat,
    Message,
    decode,
    encode,
)
from mtdist.errors import ClusterError

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

_HEARTBEATS_PER_TIMEOUT = 5
# A node that is still joining does not know the job's peer timeout.
_MAX_HEARTBEAT_SECONDS = 1
_CLOSE_SECONDS = 2


class ChannelLostError(Exception):
    """The peer closed the connection, went silent or broke the protocol."""


class ProtocolError(ChannelLostError):
    """The peer sent something that mtdist would not send."""

    def __init__(self, symptom: str = "it does not speak mtdist's protocol") -> None:
        super().__init__(symptom)


class Channel:
    """A channel connects a supervisor to the coordinator. Both ends send heartbeats."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer_timeout: float
    ) -> None:
        self._reader, self._writer, self._peer_timeout = reader, writer, peer_timeout
        self.local_host = _parse_host(writer.get_extra_info("sockname"))
        self.peer_host = _parse_host(writer.get_extra_info("peername"))
        """The peer's IP address. Like `local_host`, it is None if both ends are in one process."""
        self._heartbeat_task = asyncio.create_task(self._send_heartbeats())

    @classmethod
    async def from_socket(cls, connection: socket.socket, peer_timeout: float) -> "Channel":
        streams = await asyncio.open_connection(sock=connection, limit=MAX_MESSAGE_BYTES)
        return cls(*streams, peer_timeout)

    def send(self, message: Message) -> None:
        """Queue a message without waiting or failing. `receive` reports a broken connection."""
        self._write(encode(message))

    async def receive(self) -> Message:
        """Return the next message that is not a heartbeat, or raise `ChannelLostError`."""
        while True:
            try:
                message = decode(await self._read_with_timeout(self._reader.readuntil()))
            except (ValueError, asyncio.LimitOverrunError):
                raise ProtocolError from None
            if not isinstance(message, Heartbeat):
                return message

    @overload
    async def expect(self, kind: type[A], /) -> A: ...
    @overload
    async def expect(self, kind: type[A], other: type[B], /) -> A | B: ...
    @overload
    async def expect(self, kind: type[A], second: type[B], third: type[C], /) -> A | B | C: ...
    async def expect(self, *kinds: type) -> object:
        """Return the next message, which must be of one of these kinds.

        If the peer sends `Exit` instead, its reason is raised as a `ClusterError`.
        """
        message = await self.receive()
        if isinstance(message, Exit):
            raise ClusterError(message.reason)
        if not isinstance(message, kinds):
            raise ProtocolError(f"it sent an unexpected '{message.kind}' message")
        return message

    async def send_chunk(self, data: bytes) -> None:
        """Send up to `MAX_CHUNK_BYTES` raw bytes, and wait until the peer has room for more."""
        # One write, so that no heartbeat can come between the header and its bytes.
        self._write(encode(ChunkHeader(size=len(data))) + data)
        try:
            await asyncio.wait_for(self._writer.drain(), self._peer_timeout)
        except OSError:
            raise ChannelLostError("it stopped reading") from None

    async def receive_chunk(self) -> bytes:
        """Return the bytes that the peer passed to `send_chunk`."""
        header = await self.expect(ChunkHeader)
        return await self._read_with_timeout(self._reader.readexactly(header.size))

    async def wait_for_hang_up(self) -> None:
        """Tell the peer that nothing more will come, and give it a moment to close first.

        A peer that writes to a closed connection gets a reset, and loses what it had yet to read.
        """
        self._heartbeat_task.cancel()
        with suppress(OSError):  # TimeoutError is an OSError too
            self._writer.write_eof()
            async with asyncio.timeout(_CLOSE_SECONDS):
                while await self._reader.read(MAX_MESSAGE_BYTES):
                    pass

    async def close(self) -> None:
        """Close the connection, after a short wait for queued messages to leave."""
        self._heartbeat_task.cancel()
        self._writer.close()
        with suppress(OSError):
            await asyncio.wait_for(asyncio.shield(self._writer.wait_closed()), _CLOSE_SECONDS)
        self.abort()

    def abort(self) -> None:
        """Drop the connection at once. A pending `receive` raises `ChannelLostError`."""
        self._writer.transport.abort()

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def _read_with_timeout(self, read: Awaitable[bytes]) -> bytes:
        try:
            # Within one process there is no timeout, or Ctrl-Z would make the process lose itself.
            async with asyncio.timeout(self._peer_timeout if self.peer_host else None):
                return await read
        except TimeoutError:
            raise ChannelLostError(f"silent for {self._peer_timeout:g} s") from None
        except (OSError, EOFError):
            raise ChannelLostError("the connection closed") from None

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(
                min(_MAX_HEARTBEAT_SECONDS, self._peer_timeout / _HEARTBEATS_PER_TIMEOUT)
            )
            self.send(Heartbeat())


def _parse_host(socket_name: object) -> str | None:
    # A dual-stack listener writes IPv4 addresses in their IPv6 form.
    return socket_name[0].removeprefix("::ffff:") if isinstance(socket_name, tuple) else None
