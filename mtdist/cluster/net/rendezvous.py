"""This module holds the TCP rendezvous: node0 listens, and the others connect, in any order."""

import asyncio
import errno
import ipaddress
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mtdist.cluster.net.channel import Channel, ChannelLostError, ProtocolError
from mtdist.cluster.net.handshake import Credentials, StillPreparingError, authenticate_to_node0
from mtdist.cluster.net.interfaces import LOOPBACK, describe_interfaces, open_listener
from mtdist.cluster.net.messages import MAX_MESSAGE_BYTES, Preparing, encode
from mtdist.cluster.net.path_check import check_path
from mtdist.config.sections.cluster import Address, ClusterConfig
from mtdist.errors import ClusterError

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_RETRY_SECONDS = 0.25
_MAX_ANSWERED_CONNECTIONS = 64


def listen(address: Address) -> socket.socket:
    """Open node0's listening socket, or raise a `ClusterError` that says why it cannot."""
    try:
        *preferred, last = _resolve_bind_hosts(address.host)
        for host in preferred:
            try:
                return open_listener(host, address.port)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise
        return open_listener(last, address.port)
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            remedy = f"Port {address.port} is taken: stop what uses it, or choose another port."
        else:
            remedy = (
                "Rank 0 must run where this address is; in Docker, that takes --network host. "
                + describe_interfaces()
            )
        raise ClusterError(
            f"Cannot listen at {address}: {_describe_error(error)}.\n{remedy}"
        ) from None


@contextmanager
def announce_preparation(address: Address) -> Iterator[None]:
    """Tell whoever connects during the block that node0 is busy, so that no node gives up on it.

    A wrong address or a port that is taken is then also reported before the work, and not after.
    """
    is_over = threading.Event()
    with listen(address) as listener:
        listener.settimeout(_RETRY_SECONDS)
        thread = threading.Thread(target=_answer_until, args=(is_over, listener), daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()


async def connect_to_node0(
    address: Address,
    config: ClusterConfig,
    credentials: Credentials,
    advice: str = "",
    *,
    is_returning: bool = False,
) -> Channel:
    """Retry until node0 answers, and return a channel that has passed the handshake.

    `advice` is added to the log lines about the wait. `is_returning` skips the path check. The
    timeout does not count the time in which node0 prepares its text.
    """
    started = last_answer = time.monotonic()
    reminders, was_preparing = schedule_reminders(), False
    next_reminder = next(reminders)
    while True:
        try:
            return await _connect_once(address, config, credentials, is_returning)
        except ProtocolError:
            raise ClusterError(
                f"The program at {address} is not mtdist's rank 0. "
                "Check the address, or choose another port."
            ) from None
        except StillPreparingError:
            last_answer, is_preparing = time.monotonic(), True
            cause = "it is preparing the text"
        except (OSError, ChannelLostError) as error:
            cause, is_preparing = _describe_error(error), False
        if time.monotonic() - last_answer >= config.rendezvous_timeout:
            raise ClusterError(
                f"Rank 0 did not answer at {address} within {config.rendezvous_timeout:g} s "
                f"({cause}).\nCheck that node0 is running, that this is its address, and that no "
                "firewall blocks the port. --rendezvous-timeout sets the wait."
            )
        if time.monotonic() - started >= next_reminder or (is_preparing and not was_preparing):
            remedy = "" if is_preparing else advice
            logger.info(f"waiting for rank 0 at {address} ({cause}). {remedy}".strip())
            next_reminder, was_preparing = next(reminders), was_preparing or is_preparing
        await asyncio.sleep(_RETRY_SECONDS)


def schedule_reminders() -> Iterator[float]:
    """Yield the seconds into a wait at which to log a reminder: 0, and then ever less often."""
    seconds = 0.0
    while True:
        yield seconds
        seconds += min(max(seconds, 10), 120)


def _answer_until(is_over: threading.Event, listener: socket.socket) -> None:
    # Closing with the peer's greeting unread would reset the connection, and may lose the answer.
    answered: deque[socket.socket] = deque()
    while not is_over.is_set():
        with suppress(OSError):
            answered.append(listener.accept()[0])
            answered[-1].sendall(encode(Preparing()))
        if len(answered) > _MAX_ANSWERED_CONNECTIONS:
            answered.popleft().close()
    for connection in answered:
        connection.close()


async def _connect_once(
    address: Address, config: ClusterConfig, credentials: Credentials, is_returning: bool
) -> Channel:
    async with asyncio.timeout(min(_CONNECT_SECONDS, config.rendezvous_timeout)):
        # A name may have an IPv6 and an IPv4 address, of which only one works.
        reader, writer = await asyncio.open_connection(
            *address, limit=MAX_MESSAGE_BYTES, happy_eyeballs_delay=0.25
        )
    channel = Channel(reader, writer, config.peer_timeout)
    try:
        # Retrying a closed local port for long enough connects a socket to itself.
        if writer.get_extra_info("sockname") == writer.get_extra_info("peername"):
            raise ConnectionRefusedError(errno.ECONNREFUSED, "")
        async with asyncio.timeout(config.peer_timeout):
            await authenticate_to_node0(channel, credentials, is_returning=is_returning)
        if not is_returning:
            await check_path(channel, config.socket_ifname, is_node0=False)
    except BaseException:
        await channel.close()
        raise
    return channel


def _resolve_bind_hosts(host: str) -> list[str]:
    if host == "localhost":
        return [LOOPBACK]
    found = [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    reachable = [a for a in found if a == host or not ipaddress.ip_address(a).is_loopback]
    if reachable:
        return reachable
    # Debian maps a machine's own name to 127.0.1.1, which its peers cannot connect to.
    logger.info("%s resolves to %s here, so its port is open on all addresses", host, found[0])
    return ["::", "0.0.0.0"] if socket.has_dualstack_ipv6() else ["0.0.0.0"]


def _describe_error(error: Exception) -> str:
    if isinstance(error, socket.gaierror):
        return "the name does not resolve"
    if isinstance(error, TimeoutError):
        return "no reply"
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)
