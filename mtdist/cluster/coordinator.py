"""Runs beside rank 0's supervisor: waits for the ranks, and steps them through generations."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from mtdist.cluster.channel import Channel, ChannelLostError
from mtdist.cluster.interfaces import is_own_address
from mtdist.cluster.job import Job
from mtdist.cluster.ladder import Ladder
from mtdist.cluster.messages import Abort, Ended, Exit, Ready, Start
from mtdist.cluster.rendezvous import reminder_times
from mtdist.cluster.worker_process import MAX_ABORT_SECONDS
from mtdist.errors import ClusterError, MtdistError

logger = logging.getLogger(__name__)

_RESERVATION_SECONDS = 60


@dataclass
class _Member:
    channel: Channel
    ready: Ready | None = None
    ended: Ended | None = None

    @property
    def has_failed(self) -> bool:
        return self.ended is not None and self.ended.cause != "finished"


class Coordinator:
    def __init__(self, job: Job) -> None:
        self._job, self._config, self._world_size = job, job.cluster, job.placement.world_size
        self._ladder = Ladder(job.cluster, self._world_size)
        self._members: dict[int, _Member] = {}
        self._reserved_until: dict[int, float] = {}
        self._changed = asyncio.Event()
        self._failure: MtdistError | None = None
        self._waiting_since = 0.0
        self.has_started = False
        self.last_word: Exit | None = None

    async def run(self) -> None:
        """Returns once every member has been told to exit."""
        try:
            verdict = await self._run_generations()
        except MtdistError as error:
            verdict = Exit(exit_code=error.exit_code, reason=str(error))
        self.last_word = verdict
        for member in self._members.values():
            member.channel.send(verdict)
        # Closing first could reset a connection before its peer has read the verdict.
        self._failure = None
        await self._until(lambda: not self._members, self._config.peer_timeout)

    def fail(self, error: MtdistError) -> None:
        """Stop every rank with this error."""
        if self.last_word is None:
            self._failure = error
            self._notify()

    def free_ranks(self) -> list[int]:
        """Those that no node holds or has been promised."""
        promised = {r for r, until in self._reserved_until.items() if until > time.monotonic()}
        taken = {*self._members, *promised, *self._job.placement.local_ranks}
        return [rank for rank in range(self._world_size) if rank not in taken]

    def reserve(self, count: int) -> list[int]:
        """Promise up to `count` ranks in a row to a node that is joining."""
        free = self.free_ranks()
        ranks = [rank for index, rank in enumerate(free[:count]) if rank == free[0] + index]
        self._reserved_until |= dict.fromkeys(ranks, time.monotonic() + _RESERVATION_SECONDS)
        return ranks

    def keep_waiting(self) -> None:
        """Start the rendezvous timeout again, because a missing node is on its way."""
        self._waiting_since = time.monotonic()

    async def follow(self, rank: int, channel: Channel) -> None:
        """Take a supervisor into the job, and listen to it for as long as it is there."""
        if not 0 <= rank < self._world_size:
            raise ClusterError(f"There is no rank {rank} in a world of {self._world_size}.")
        if self.has_started:  # a node may come back before its old connection has timed out
            await self._until(lambda: rank not in self._members, self._config.peer_timeout)
        if holder := self._members.get(rank):
            raise ClusterError(
                f"Rank {rank} is claimed twice, from {holder.channel.peer_host or 'node0'} and "
                f"from {channel.peer_host}.\nGive each node its own --distributed-rank, and mind "
                "that a node takes a rank for each GPU unless --nprocs-per-node says otherwise."
            )
        if self.last_word:  # the job ended before this rank got in
            channel.send(self.last_word)
            return
        member = self._members[rank] = _Member(channel)
        self._reserved_until.pop(rank, None)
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

    async def _run_generations(self) -> Exit:
        generation = 0
        while True:
            generation += 1
            team = await self._gather()
            verdict = self._ladder.after(await self._run_generation(generation, team))
            if isinstance(verdict, Exit):
                return verdict
            for member in team.values():
                member.ready = member.ended = None
                member.channel.send(verdict)

    async def _gather(self) -> dict[int, _Member]:
        """Wait for every rank, or for an error that makes the wait pointless."""

        def is_over() -> bool:
            errors = (m.ended and m.ended.cause == "error" for m in self._members.values())
            return len(self._members) == self._world_size or any(errors)

        self.keep_waiting()
        started, timeout, reminders = (
            self._waiting_since,
            self._config.rendezvous_timeout,
            reminder_times(),
        )
        while True:
            # The extra moment lets this node's own ranks arrive unannounced.
            wake = min(started + next(reminders) + 0.5, self._waiting_since + timeout)
            if await self._until(is_over, wake - time.monotonic()):
                break
            missing = sorted(set(range(self._world_size)) - set(self._members))
            who = f"rank {', '.join(map(str, missing))} at {self._job.placement.rendezvous}"
            advice = self._job.how_to_start(missing[0])
            if time.monotonic() >= self._waiting_since + timeout:
                raise ClusterError(
                    f"Waited {timeout:g} s in vain for {who} (--rendezvous-timeout).\n{advice}"
                )
            logger.info("waiting for %s. %s", who, advice)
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
        self.has_started = True
        channels = [member.channel for _, member in sorted(team.items())]
        # Ranks on node0's own machine need the route to a rank that is not.
        remote = [c.peer_host for c in channels if c.peer_host and not is_own_address(c.peer_host)]
        for channel in channels:
            start = Start(
                generation=generation,
                rung=self._ladder.rung,
                reason=self._ladder.reason,
                warnings=_version_warnings(workers),
                store_port=workers[0].store_port,
                peer_host=remote[0] if remote and channel.peer_host not in remote else None,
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


def _version_warnings(workers: dict[int, Ready]) -> list[str]:
    """One for each library. Other versions usually work together, so this is no error."""
    warnings = {
        name: f"{name} differs: {ours} on rank 0, {worker.versions[name]} on rank {rank}"
        for name, ours in workers[0].versions.items()
        for rank, worker in sorted(workers.items(), reverse=True)
        if worker.versions.get(name, ours) != ours
    }
    return list(warnings.values())
