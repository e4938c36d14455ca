"""This module copies one of node0's data folders, and downloads only what this machine lacks."""

import asyncio
import fcntl
import glob
import hashlib
import logging
import shutil
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from mtdist.cluster.net.channel import Channel
from mtdist.cluster.net.messages import Fetch, Fetched, Listing, OfferedFile
from mtdist.errors import DataError
from mtdist.files import atomic_file, hash_file

logger = logging.getLogger(__name__)

MakeFolder = Callable[[str], Path]
"""This function returns the private folder in the cache for a key, and creates it if need be."""

_PROGRESS_SECONDS = 2
_LOCK_POLL_SECONDS = 0.1
_MAX_WAIT_SECONDS = 600


async def receive_folder(channel: Channel, make_folder: MakeFolder) -> Path:
    """Return a complete copy of the folder that node0 lists next."""
    files = list[OfferedFile]()
    while (listing := await channel.expect(Listing)).has_more:
        files += listing.files
    files += listing.files
    folder = make_folder("".join(sorted(f"{file.sha256} {file.name}\n" for file in files)))
    async with _take_turn(folder):
        missing = [f for f in files if not await asyncio.to_thread(_take_from_cache, f, folder)]
        cached = len(files) - len(missing)
        logger.info("%d of %d files are cached in %s", cached, len(files), folder)
        await _download_files(missing, folder, channel)
    channel.send(Fetched())
    return folder


@asynccontextmanager
async def _take_turn(folder: Path) -> AsyncIterator[None]:
    """Let one of the launchers that share a cache download at a time, so the others need not.

    That only saves time, so a launcher that is suspended in its turn holds nobody up for good.
    """
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    with (folder / ".lock").open("wb") as file:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                await asyncio.sleep(_LOCK_POLL_SECONDS)
                continue
            except OSError:  # the file system has no locks
                pass
            break
        yield


def _take_from_cache(offered: OfferedFile, folder: Path) -> bool:
    """Return whether `folder` holds the file, after linking it from another entry if one has it.

    Where node0 uses the same cache, its own entries hold every file.
    """
    path = folder / offered.name
    for candidate in (path, *folder.parent.glob(f"*/{glob.escape(offered.name)}")):
        with suppress(OSError):
            has_size = candidate.stat().st_size == offered.size
            if has_size and hash_file(candidate) == offered.sha256:
                if candidate != path:
                    path.unlink(missing_ok=True)
                    path.hardlink_to(candidate)
                return True
    return False


async def _download_files(files: Sequence[OfferedFile], folder: Path, channel: Channel) -> None:
    total, free = sum(file.size for file in files), shutil.disk_usage(folder).free
    if total > free:
        raise DataError(
            f"The data needs {total / 1e6:,.0f} MB, but {folder} has {free / 1e6:,.0f} MB free. "
            "Choose another --cache-dir."
        )
    received = 0
    started_at = logged_at = time.monotonic()
    for offered in files:
        channel.send(Fetch(name=offered.name))
        digest = hashlib.sha256()
        with atomic_file(folder / offered.name) as partial, partial.open("wb") as file:
            partial.chmod(0o600)
            while file.tell() < offered.size:
                data = (await channel.receive_chunk())[: offered.size - file.tell()]
                file.write(data)
                digest.update(data)
                received += len(data)
                if received == total or time.monotonic() - logged_at > _PROGRESS_SECONDS:
                    logged_at = time.monotonic()
                    speed = received / 1e6 / (logged_at - started_at)
                    logger.info(
                        f"fetched {received / 1e6:,.1f} of {total / 1e6:,.1f} MB "
                        f"({received / total:.0%}, {speed:.1f} MB/s)"
                    )
            if digest.hexdigest() != offered.sha256:
                raise DataError(f"{offered.name} fails its checksum. Has it changed?")
