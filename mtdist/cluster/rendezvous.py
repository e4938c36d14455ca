"""The two ends of the explicit TCP rendezvous. Either may start first."""

import asyncio
import errno
import ipaddress
import logging
import os
import socket
import time
from collections.abc import Iterator

from mtdist.cluster.channel import Channel
from mtdist.cluster.interfaces import describe_interfaces
from mtdist.cluster.messages import MAX_MESSAGE_BYTES
from mtdist.config.cluster import Address, ClusterConfig
from mtdist.errors import ClusterError

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_DIAL_SECONDS = 5
_REDIAL_SECONDS = 0.25


def open_listener(host: str, port: int = 0) -> socket.socket:
    """Listen on one numeric address. Port 0 lets the kernel choose."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=1024)


def listen(address: Address) -> socket.socket:
    """Rank 0's end."""
    try:
        return open_listener(_host_to_bind(address.host), address.port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            remedy = f"Port {address.port} is taken: stop what uses it, or choose another port."
        else:
            remedy = (
                f"Rank 0 must run on the machine that has this address. {describe_interfaces()}"
            )
        raise ClusterError(f"Cannot listen at {address}: {_cause(error)}.\n{remedy}") from None


async def dial(address: Address, config: ClusterConfig) -> Channel:
    """Every other node's end: keep trying until the rendezvous timeout."""
    started, reminders = time.monotonic(), reminder_times()
    next_reminder = next(reminders)
    while True:
        try:
            async with asyncio.timeout(min(_DIAL_SECONDS, config.rendezvous_timeout)):
                streams = await asyncio.open_connection(*address, limit=MAX_MESSAGE_BYTES)
        except OSError as error:
            cause = _cause(error)
        else:
            # Dialling a closed local port for long enough connects a socket to itself.
            writer = streams[1]
            if writer.get_extra_info("sockname") != writer.get_extra_info("peername"):
                return Channel(*streams, config.peer_timeout)
            writer.transport.abort()
            cause = os.strerror(errno.ECONNREFUSED)
        waited = time.monotonic() - started
        if waited >= config.rendezvous_timeout:
            raise ClusterError(
                f"Rank 0 did not answer at {address} within {config.rendezvous_timeout:g} s "
                f"({cause}).\nCheck that node0 is running, that this is its address, and that no "
                "firewall blocks the port. --rendezvous-timeout sets the wait."
            )
        if waited >= next_reminder:
            logger.info("waiting for rank 0 at %s (%s). %s", address, cause, how_to_start(0))
            next_reminder = next(reminders)
        await asyncio.sleep(_REDIAL_SECONDS)


def reminder_times() -> Iterator[float]:
    """Seconds into a wait at which to say what it is for: at once, then ever less often."""
    seconds = 0.0
    while True:
        yield seconds
        seconds += min(max(seconds, 10), 120)


def how_to_start(rank: int) -> str:
    return (
        f"Start it with the same command and --distributed-rank {rank} "
        f"(scripts/train_multinode.sh node{rank})."
    )


def _host_to_bind(host: str) -> str:
    resolved = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    if host == "localhost":
        return LOOPBACK
    # Debian maps a machine's own name to 127.0.1.1, which is not what its peers will dial.
    if resolved != host and ipaddress.ip_address(resolved).is_loopback:
        logger.warning("%s resolves to %s here, so rank 0 listens on all addresses", host, resolved)
        return "0.0.0.0"
    return resolved


def _cause(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "the name does not resolve"
    if isinstance(error, TimeoutError):
        return "no reply"
    return os.strerror(error.errno) if error.errno else str(error)
