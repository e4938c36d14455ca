"""Both ends of `mtdist join`: node0 hands over its options, its files and a rank."""

import asyncio
import hashlib
import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mtdist.cluster.channel import Channel, ChannelLostError
from mtdist.cluster.coordinator import Coordinator
from mtdist.cluster.job import Job
from mtdist.cluster.messages import (
    MAX_CHUNK_BYTES,
    Chunk,
    Exit,
    Fetch,
    JoinRequest,
    Offer,
    OfferedFile,
    Seat,
    SeatRequest,
)
from mtdist.cluster.rendezvous import dial
from mtdist.config.cluster import Address, ClusterConfig
from mtdist.config.options import Values
from mtdist.errors import ClusterError, DataError
from mtdist.files import atomic_file
from mtdist.version import __version__

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2
_FULL = "The job has all its ranks. Raise --distributed-world-size on node0 to add more."


class Host:
    """Node0's end."""

    def __init__(self, job: Job, coordinator: Coordinator) -> None:
        self._invitation, self._coordinator = job.invitation, coordinator
        self._listing: list[OfferedFile] = []

    async def serve(self, request: JoinRequest, channel: Channel) -> None:
        try:
            await self._serve(request, channel)
        except ClusterError as error:
            channel.send(Exit(exit_code=error.exit_code, reason=str(error)))
            raise

    async def _serve(self, request: JoinRequest, channel: Channel) -> None:
        if self._invitation is None:
            raise ClusterError("Only a training run can be joined, and this job is none.")
        if request.version != __version__:
            raise ClusterError(f"node0 has mtdist {__version__}, and the other {request.version}.")
        if not self._coordinator.free_ranks():
            raise ClusterError(_FULL)
        paths = {path.name: path for path in self._invitation.files}
        self._listing = self._listing or await asyncio.to_thread(
            lambda: [*map(_describe, paths.values())]
        )
        channel.send(Offer(options=self._invitation.options, files=self._listing))
        while isinstance(wish := await channel.expect(Fetch, SeatRequest), Fetch):
            if wish.name not in paths:
                raise ClusterError(f"{wish.name} is not one of the run's files.")
            logger.info("sending %s to %s", wish.name, channel.peer_host)
            with paths[wish.name].open("rb") as file:
                while data := file.read(MAX_CHUNK_BYTES):
                    channel.send(Chunk(data=data))
                    await channel.drain()
                    self._coordinator.keep_waiting()
        if not (ranks := self._coordinator.reserve(wish.count)):
            raise ClusterError(_FULL)
        channel.send(Seat(first_rank=ranks[0], count=len(ranks)))


@dataclass(frozen=True)
class Admission:
    options: Values
    """As node0 sent them: the caller decides which to trust."""
    folder: Path
    seat: Seat


async def ask_to_join(
    address: Address, config: ClusterConfig, cache: Path, ranks: int
) -> Admission:
    """The newcomer's end. The files land in a folder of `cache` that is named by their content."""
    channel = await dial(address, config)
    try:
        channel.send(JoinRequest(version=__version__))
        offer = await channel.expect(Offer)
        listing = "".join(sorted(f"{file.sha256} {file.name}\n" for file in offer.files))
        folder = cache / hashlib.sha256(listing.encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        missing = await asyncio.to_thread(
            lambda: [f for f in offer.files if not _is_cached(f, folder)]
        )
        logger.info(
            "%d of %d files are cached in %s",
            len(offer.files) - len(missing),
            len(offer.files),
            folder,
        )
        await _fetch(missing, folder, channel)
        channel.send(SeatRequest(count=ranks))
        return Admission(offer.options, folder, await channel.expect(Seat))
    except ChannelLostError as error:
        raise ClusterError(
            f"Lost node0 while joining ({error}). Join again; the files that arrived are kept."
        ) from None
    finally:
        await channel.close()


async def _fetch(files: Sequence[OfferedFile], folder: Path, channel: Channel) -> None:
    total, free = sum(file.size for file in files), shutil.disk_usage(folder).free
    if total > free:
        raise DataError(
            f"The data needs {total / 1e6:,.0f} MB, but {folder} has {free / 1e6:,.0f} MB free. "
            "Choose another --cache-dir."
        )
    received, started = 0, time.monotonic()
    reported = started
    for offered in files:
        channel.send(Fetch(name=offered.name))
        digest = hashlib.sha256()
        with atomic_file(folder / offered.name) as partial, partial.open("wb") as file:
            while file.tell() < offered.size:
                data = (await channel.expect(Chunk)).data[: offered.size - file.tell()]
                file.write(data)
                digest.update(data)
                received += len(data)
                if received == total or time.monotonic() - reported > _PROGRESS_SECONDS:
                    reported = time.monotonic()
                    speed = received / 1e6 / (reported - started)
                    logger.info(
                        f"fetched {received / 1e6:,.1f} of {total / 1e6:,.1f} MB "
                        f"({received / total:.0%}, {speed:.1f} MB/s)"
                    )
            if digest.hexdigest() != offered.sha256:
                raise DataError(f"{offered.name} fails its checksum. Has it changed?")


def _describe(path: Path) -> OfferedFile:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return OfferedFile(name=path.name, size=path.stat().st_size, sha256=digest)


def _is_cached(offered: OfferedFile, folder: Path) -> bool:
    path = folder / offered.name
    return path.is_file() and _describe(path) == offered
