"""This module authenticates each new connection to node0, and then dispatches it."""

import asyncio
import hmac
import logging
from collections.abc import Mapping

from mtdist.cluster.coordinator.connection_limits import ConnectionLimiter
from mtdist.cluster.coordinator.join_server import JoinServer
from mtdist.cluster.coordinator.membership import Membership
from mtdist.cluster.job import Job
from mtdist.cluster.net.channel import Channel, ChannelLostError
from mtdist.cluster.net.handshake import AuthenticatedPeer, authenticate_peer
from mtdist.cluster.net.messages import DataRequest, Exit, Hello, JoinRequest
from mtdist.cluster.net.path_check import check_path
from mtdist.errors import ClusterError, MtdistError, OutdatedChoicesError

logger = logging.getLogger(__name__)

_MAX_DIFFERENCES_SHOWN = 20


class ConnectionAcceptor:
    """The acceptor passes a supervisor to `Membership`, and a request for data to `JoinServer`."""

    def __init__(self, job: Job, membership: Membership) -> None:
        self._job, self._membership = job, membership
        self._join_server, self._limiter = JoinServer(job, membership), ConnectionLimiter()
        self._connections: set[asyncio.Task[None]] = set()

    def accept(self, channel: Channel) -> None:
        task = asyncio.create_task(self._serve(channel))
        self._connections.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self._connections.discard)

    async def _serve(self, channel: Channel) -> None:
        try:
            # A node that is early for the next job on this port will connect again.
            if self._membership.final_exit and channel.peer_host:
                return
            if peer := await self._authenticate(channel):
                await self._serve_authenticated(channel, peer)
        except (ChannelLostError, MtdistError, OSError) as error:
            logger.warning("turned away %s: %s", channel.peer_host, _describe_error(error))
            await channel.wait_for_hang_up()
        finally:
            await channel.close()

    async def _authenticate(self, channel: Channel) -> AuthenticatedPeer | None:
        """Return None if the handshake fails. Such a peer learns nothing and stops nothing."""
        if not channel.peer_host:  # a supervisor in this process
            return AuthenticatedPeer(is_returning=True, has_token=True)
        try:
            with self._limiter.track_unauthenticated(channel):
                async with asyncio.timeout(self._job.cluster.peer_timeout):
                    return await authenticate_peer(channel, self._job.credentials)
        except (ChannelLostError, ClusterError, TimeoutError) as error:
            self._limiter.log_refusal(channel.peer_host, _describe_error(error))
            return None

    async def _serve_authenticated(self, channel: Channel, peer: AuthenticatedPeer) -> None:
        """Serve a peer that knows the secret. Before the first attempt, its errors end the job."""
        config = self._job.cluster
        try:
            if not peer.is_returning:
                await check_path(channel, config.socket_ifname, is_node0=True)
            async with asyncio.timeout(config.peer_timeout):
                request = await channel.expect(Hello, JoinRequest, DataRequest)
            if isinstance(request, Hello):
                self._require_same_job(request, channel, is_returning=peer.is_returning)
                self._membership.ranks_with_gpu |= request.ranks_with_gpu
                await self._membership.serve_member(request.rank, channel)
                return
            if isinstance(request, DataRequest):
                self._require_same_inputs(request, channel)
        except MtdistError as error:
            channel.send(Exit(exit_code=error.exit_code, reason=str(error)))
            if self._membership.has_started or isinstance(error, OutdatedChoicesError):
                raise  # the job continues without this peer, or waits for it
            self._membership.fail(error)
            await channel.wait_for_hang_up()
            return
        await self._join_server.serve(request, channel, has_token=peer.has_token)

    def _require_same_job(self, hello: Hello, channel: Channel, *, is_returning: bool) -> None:
        join_data, ours = self._job.join_data, Hello(rank=0, identity=self._job.identity).identity
        if is_returning and join_data and join_data.choices and hello.identity != ours:
            raise OutdatedChoicesError("node0 has come back with other options or data.")
        _require_equal(ours, hello, channel)

    def _require_same_inputs(self, request: DataRequest, channel: Channel) -> None:
        inputs = self._job.join_data and self._job.join_data.inputs
        identity = inputs.identity if inputs else self._job.identity
        _require_equal(Hello(rank=0, identity=identity).identity, request, channel)
        if not (inputs and hmac.compare_digest(request.proof.encode(), inputs.proof.encode())):
            raise ClusterError(
                f"Rank {request.rank} at {channel.peer_host} does not hold all of rank 0's text."
            )


def _require_equal(ours: Mapping[str, str], request: Hello | DataRequest, channel: Channel) -> None:
    rank, theirs = request.rank, request.identity
    # Another version or command causes many other differences, so report it alone.
    for names in (["mtdist version", "job"], {**ours, **theirs}):
        if differences := [name for name in names if ours.get(name) != theirs.get(name)]:
            lines = [
                f"  {name}: {ours.get(name, 'not set')} on rank 0, "
                f"{theirs.get(name, 'not set')} on rank {rank}"
                for name in differences[:_MAX_DIFFERENCES_SHOWN]
            ]
            heading = f"Rank {rank} at {channel.peer_host} differs from rank 0:"
            remedy = "Give every node the same flags, data and version of mtdist."
            raise ClusterError("\n".join([heading, *lines, remedy]))


def _describe_error(error: Exception) -> str:
    return str(error) or "it did not answer in time"
