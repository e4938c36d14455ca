"""Runs beside rank 0's supervisor: admits the ranks, and steps them through generations."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from mtdist.cluster.channel import Channel, ChannelLostError
from mtdist.cluster.ladder import Ladder
from mtdist.cluster.messages import Abort, Ended, Exit, Hello, Ready, Start
from mtdist.cluster.rendezvous import how_to_start, reminder_times
from mtdist.cluster.worker_process import MAX_ABORT_SECONDS
from mtdist.config.cluster import ClusterConfig
from mtdist.errors import ClusterError, MtdistError

logger = logging.getLogger(__name__)

_MAX_DIFFERENCES_SHOWN = 20


@dataclass
class _Member:
    channel: Channel
    ready: Ready | None = None
    ended: Ended | None = None

    @property
    def has_failed(self) -> bool:
        return self.ended is not None and self.ended.cause != "finished"


class Coordinator:
    def __init__(self, config: ClusterConfig, world_size: int, identity: Mapping[str, str]) -> None:
        self._config, self._world_size, self._identity = config, world_size, identity
        self._ladder = Ladder(config, world_size)
        self._members: dict[int, _Member] = {}
        self._changed = asyncio.Event()
        self._has_started = False
        self._failure: MtdistError | None = None

    async def run(self) -> None:
        """Returns once every member has been told to exit."""
        try:
            for generation in itertools.count(1):
                team = await self._gather()
                verdict = self._ladder.after(await self._run_generation(generation, team))
                if isinstance(verdict, Exit):
                    break
                for member in team.values():
                    member.ready = member.ended = None
                    member.channel.send(verdict)
        except MtdistError as error:
            verdict = Exit(exit_code=error.exit_code, reason=str(error))
        for member in self._members.values():
            member.channel.send(verdict)
        # Closing first could reset a connection before its peer has read the verdict.
        self._failure = None
        await self._until(lambda: not self._members, self._config.peer_timeout)

    def fail(self, error: MtdistError) -> None:
        """Stop every rank with this error."""
        self._failure = error
        self._notify()

    async def serve(self, channel: Channel) -> None:
        """Attend to one connection for as long as it lasts."""
        try:
            async with asyncio.timeout(self._config.peer_timeout):
                hello = await channel.receive()
            if not isinstance(hello, Hello):
                raise ChannelLostError("it did not introduce itself")
            if objection := await self._objection_to(hello, channel):
                channel.send(Exit(exit_code=ClusterError.exit_code, reason=objection))
                if not self._has_started:
                    self.fail(ClusterError(objection))
                    return
                raise ChannelLostError(objection)
            await self._follow(hello.rank, channel)
        except (ChannelLostError, TimeoutError) as error:
            logger.warning("turned away %s: %s", channel.peer_host, str(error) or "it said nothing")
        finally:
            await channel.close()

    async def _objection_to(self, hello: Hello, channel: Channel) -> str | None:
        ours, theirs = self._identity, hello.identity
        differences = [
            f"  {name}: {ours.get(name)} on rank 0, {theirs.get(name)} on rank {hello.rank}"
            for name in {**ours, **theirs}
            if ours.get(name) != theirs.get(name)
        ]
        if differences:
            heading = f"Rank {hello.rank} at {channel.peer_host} differs from rank 0:"
            remedy = "Give every node the same flags, data and version of mtdist."
            return "\n".join([heading, *differences[:_MAX_DIFFERENCES_SHOWN], remedy])
        if not 0 <= hello.rank < self._world_size:
            return f"There is no rank {hello.rank} in a world of {self._world_size}."
        if self._has_started:  # a node may come back before its old connection has timed out
            await self._until(lambda: hello.rank not in self._members, self._config.peer_timeout)
        if holder := self._members.get(hello.rank):
            return (
                f"Rank {hello.rank} is claimed twice, from {holder.channel.peer_host or 'node0'} "
                f"and from {channel.peer_host}. Give each node its own --distributed-rank."
            )
        return None

    async def _follow(self, rank: int, channel: Channel) -> None:
        member = self._members[rank] = _Member(channel)
        if channel.peer_host:
            logger.info("rank %d joined from %s", rank, channel.peer_host)
        try:
            while True:
                self._notify()
                match await channel.receive():
                    case Ready() as ready:
                        member.ready = ready
                    case Ended() as ended:
                        member.ended = ended
        except ChannelLostError as error:
            if member.ended is None or member.ended.cause not in ("finished", "error"):
                saved = member.ended is not None and member.ended.saved
                detail = f"lost its node {channel.peer_host} ({error})"
                member.ended = Ended(cause="lost", detail=detail, saved=saved)
        finally:
            del self._members[rank]
            self._notify()

    async def _gather(self) -> dict[int, _Member]:
        """Wait for every rank, or for an error that makes the wait pointless."""

        def is_over() -> bool:
            errors = (m.ended and m.ended.cause == "error" for m in self._members.values())
            return len(self._members) == self._world_size or any(errors)

        started, timeout = time.monotonic(), self._config.rendezvous_timeout
        for reminder in reminder_times():
            # The extra moment lets this node's own ranks arrive unannounced.
            if await self._until(
                is_over, started + min(reminder + 0.5, timeout) - time.monotonic()
            ):
                break
            missing = sorted(set(range(self._world_size)) - set(self._members))
            who = f"rank {', '.join(map(str, missing))} at {self._config.rendezvous}"
            if time.monotonic() - started >= timeout:
                raise ClusterError(
                    f"Waited {timeout:g} s in vain for {who} (--rendezvous-timeout).\n"
                    + how_to_start(missing[0])
                )
            logger.info("waiting for %s. %s", who, how_to_start(missing[0]))
        return dict(self._members)

    async def _run_generation(self, generation: int, team: dict[int, _Member]) -> dict[int, Ended]:
        # These waits need no timeout: each supervisor holds its worker to a deadline, and a
        # silent supervisor is lost.
        members = team.values()
        await self._until(lambda: all(m.ready for m in members) or any(m.ended for m in members))
        if not any(member.ended for member in members):
            self._start(generation, team)
        await self._until(
            lambda: all(m.ended for m in members) or any(m.has_failed for m in members)
        )

        for member in members:
            if not member.ended:
                member.channel.send(Abort())
        patience = MAX_ABORT_SECONDS + self._config.peer_timeout
        if not await self._until(lambda: all(member.ended for member in members), patience):
            stuck = next(rank for rank, member in team.items() if not member.ended)
            raise ClusterError(f"Rank {stuck} did not stop its worker within {patience:g} s.")
        return {rank: member.ended for rank, member in team.items() if member.ended}

    def _start(self, generation: int, team: dict[int, _Member]) -> None:
        workers = {rank: member.ready for rank, member in team.items() if member.ready}
        self._ladder.fit_to(workers)
        self._has_started = True
        channels = [member.channel for _, member in sorted(team.items())]
        # Ranks on node0's own machine need the route to a rank that is not.
        remote = next((c.peer_host for c in channels if c.peer_host != c.local_host), None)
        for channel in channels:
            start = Start(
                generation=generation,
                rung=self._ladder.rung,
                reason=self._ladder.reason,
                store_port=workers[0].store_port,
                peer_host=remote if channel.peer_host == channel.local_host else None,
            )
            channel.send(start)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (self._failure or condition()):
                    await self._changed.wait()
        if self._failure:
            raise self._failure
        return bool(condition())
