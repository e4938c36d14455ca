"""This module sends the job's options and files from node0, and to `mtdist join` a rank too."""

import asyncio
import logging
from dataclasses import replace
from functools import cache
from pathlib import Path

from mtdist.cluster.coordinator.membership import Membership
from mtdist.cluster.job import Job, JoinData
from mtdist.cluster.net.channel import Channel
from mtdist.cluster.net.handshake import JOIN_NEEDS_TOKEN
from mtdist.cluster.net.messages import (
    MAX_CHUNK_BYTES,
    DataRequest,
    Exit,
    Fetch,
    Fetched,
    JoinRequest,
    Listing,
    Offer,
    OfferedFile,
    RankGrant,
    RankRequest,
)
from mtdist.errors import ClusterError, describe_os_error
from mtdist.version import __version__

logger = logging.getLogger(__name__)

_NO_FREE_RANK = "The job has all its ranks. Raise --distributed-world-size on node0 to add more."
_FILES_PER_LISTING = 64  # these fit in one message, whatever their names


class JoinServer:
    """This server gives another node all that it needs to start its own supervisors."""

    def __init__(self, job: Job, membership: Membership) -> None:
        self._job, self._membership = job, membership
        self._describe_file = cache(OfferedFile.from_path)  # hashes each file only once

    async def serve(
        self, request: JoinRequest | DataRequest, channel: Channel, *, has_token: bool
    ) -> None:
        """Answer one request. An error is sent to the other node, and raised here too.

        The caller has checked that a `DataRequest` comes from a node that holds all the text.
        """
        try:
            if isinstance(request, JoinRequest) and not has_token:
                raise ClusterError(JOIN_NEEDS_TOKEN)
            if (join_data := self._job.join_data) is None:
                raise ClusterError(
                    "Only a training run can be joined, and node0 runs another command."
                )
            if isinstance(request, JoinRequest):
                await self._serve_join(request, join_data, channel)
            else:
                own = len(join_data.inputs.own_folders) if join_data.inputs else 0
                lacking = join_data.folders[: len(join_data.folders) - own]
                await self._send_job(replace(join_data, folders=lacking), channel)
        except ClusterError as error:
            channel.send(Exit(exit_code=error.exit_code, reason=str(error)))
            raise

    async def _serve_join(
        self, request: JoinRequest, join_data: JoinData, channel: Channel
    ) -> None:
        if request.version != __version__:
            raise ClusterError(
                f"node0 has mtdist {__version__}, but the joining node has {request.version}."
            )
        if not await self._membership.wait_for_free_rank():
            raise ClusterError(_NO_FREE_RANK)
        await self._send_job(join_data, channel)
        if not (ranks := self._membership.reserve((await channel.expect(RankRequest)).count)):
            raise ClusterError(_NO_FREE_RANK)
        channel.send(RankGrant(first_rank=ranks[0], count=len(ranks)))

    async def _send_job(self, join_data: JoinData, channel: Channel) -> None:
        world_size = self._job.placement.nominal_world_size
        offer = Offer(
            options=join_data.options | {"distributed_world_size": world_size},
            choices=join_data.choices,
            folders=len(join_data.folders),
            admits_by_data=not self._job.credentials.user_token,
        )
        channel.send(offer)
        try:
            for files in join_data.folders:
                await self._serve_folder({path.name: path for path in files}, channel)
        except OSError as error:
            raise ClusterError(f"node0 cannot read its data: {describe_os_error(error)}.") from None

    async def _serve_folder(self, paths: dict[str, Path], channel: Channel) -> None:
        """List the files of one folder, and send those that the joining node asks for."""
        files = await asyncio.to_thread(lambda: [*map(self._describe_file, paths.values())])
        for start in range(0, len(files) or 1, _FILES_PER_LISTING):
            end = start + _FILES_PER_LISTING
            channel.send(Listing(files=files[start:end], has_more=end < len(files)))
        sizes = {file.name: file.size for file in files}
        if is_long := len(files) > _FILES_PER_LISTING:
            logger.info("sending %s what it lacks of %d files", channel.peer_host, len(files))
        while isinstance(fetch := await channel.expect(Fetch, Fetched), Fetch):
            if fetch.name not in paths:
                raise ClusterError(f"{fetch.name} is not one of the run's files.")
            if not is_long:
                logger.info("sending %s to %s", fetch.name, channel.peer_host)
            with paths[fetch.name].open("rb") as file:
                # The joining node expects exactly the listed size, and would misread any excess.
                while (data := file.read(MAX_CHUNK_BYTES)) and file.tell() <= sizes[fetch.name]:
                    await channel.send_chunk(data)
                    self._membership.reset_rendezvous_timeout()
                if file.tell() != sizes[fetch.name]:
                    raise ClusterError(f"{fetch.name} has changed on node0 since the run started.")
