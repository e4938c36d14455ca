"""This module gets a job's options and files from node0, and for `mtdist join` a rank too.

It runs on the other node, before that node's supervisors start.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mtdist.cluster.job import TextInputs
from mtdist.cluster.net.channel import Channel, ChannelLostError
from mtdist.cluster.net.handshake import JOIN_NEEDS_TOKEN, Credentials
from mtdist.cluster.net.messages import DataRequest, JoinRequest, Offer, RankGrant, RankRequest
from mtdist.cluster.net.rendezvous import connect_to_node0
from mtdist.cluster.placement import Placement
from mtdist.cluster.signals import SIGNAL_POLL_SECONDS
from mtdist.cluster.supervisor.download import MakeFolder, receive_folder
from mtdist.config.sections.cluster import Address, ClusterConfig
from mtdist.errors import ClusterError
from mtdist.version import __version__

T = TypeVar("T")

_HOW_TO_START_NODE0 = "Start it with the same command and --distributed-rank 0."


class JoinResult(NamedTuple):
    """This is what a joining node has received from node0."""

    offer: Offer
    """The offer as node0 sent it. The caller decides which of its options to trust."""
    folders: list[Path]
    """The local copies of the job's data folders."""
    grant: RankGrant


def request_join(
    address: Address, config: ClusterConfig, make_folder: MakeFolder, rank_count: int
) -> JoinResult:
    """Download the job's files, and ask for up to `rank_count` ranks. This needs the token."""
    if not (credentials := Credentials()).user_token:
        raise ClusterError(JOIN_NEEDS_TOKEN)

    async def request() -> JoinResult:
        async with _connect(address, config, credentials) as channel:
            channel.send(JoinRequest(version=__version__))
            offer, folders = await _receive_job(channel, make_folder)
            channel.send(RankRequest(count=rank_count))
            return JoinResult(offer, folders, await channel.expect(RankGrant))

    return _run_on_thread(request())


def request_data(
    placement: Placement, config: ClusterConfig, inputs: TextInputs, make_folder: MakeFolder
) -> tuple[Offer, list[Path]]:
    """Download what node0 has made of its text, which must be the same as this node's."""
    address, credentials = placement.rendezvous, Credentials([inputs.digest])
    assert address

    async def request() -> tuple[Offer, list[Path]]:
        async with _connect(address, config, credentials, _HOW_TO_START_NODE0) as channel:
            rank = placement.local_ranks[0]
            channel.send(DataRequest(rank=rank, identity=inputs.identity, proof=inputs.proof))
            return await _receive_job(channel, make_folder)

    return _run_on_thread(request())


@asynccontextmanager
async def _connect(
    address: Address, config: ClusterConfig, credentials: Credentials, advice: str = ""
) -> AsyncIterator[Channel]:
    channel = await connect_to_node0(address, config, credentials, advice)
    try:
        yield channel
    except ChannelLostError as error:
        raise ClusterError(
            f"Lost node0 while joining ({error}). Run the command again; the files that arrived "
            "are kept."
        ) from None
    finally:
        await channel.close()


async def _receive_job(channel: Channel, make_folder: MakeFolder) -> tuple[Offer, list[Path]]:
    offer = await channel.expect(Offer)
    return offer, [await receive_folder(channel, make_folder) for _ in range(offer.folders)]


def _run_on_thread(request: Coroutine[Any, Any, T]) -> T:
    """Run a request beside any event loop of the caller's, such as Jupyter's. Ctrl-C cancels it."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(request)

    def run_loop() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.get_loop().run_until_complete(task)

    with ThreadPoolExecutor(1) as thread:
        try:
            running = thread.submit(run_loop)
            while not wait([running], SIGNAL_POLL_SECONDS).done:
                pass
        finally:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(task.cancel)
    return running.result()
