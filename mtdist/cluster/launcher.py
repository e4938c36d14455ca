"""Starts this node's share of a job: its supervisors and, on node0, the coordinator."""

import asyncio
import logging
import signal
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import Any

from mtdist.cluster.channel import Channel
from mtdist.cluster.coordinator import Coordinator
from mtdist.cluster.messages import MAX_MESSAGE_BYTES, Assignment, Exit
from mtdist.cluster.placement import Placement
from mtdist.cluster.rendezvous import LOOPBACK, dial, listen
from mtdist.cluster.supervisor import Job, Supervisor
from mtdist.cluster.worker_process import stop_signals
from mtdist.errors import InterruptError, error_for

logger = logging.getLogger(__name__)


def launch(job: Job, placement: Placement) -> None:
    """Run the job to its end, or raise the error that ended it."""
    loop, node = asyncio.new_event_loop(), _Node(job, placement)

    def run_loop() -> Exit:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(node.run())

    def on_signal(signal_number: int) -> None:
        with suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(node.interrupt, signal_number)

    # On a thread of its own, the loop cannot clash with the caller's, such as Jupyter's.
    with _handling_stop_signals(on_signal), ThreadPoolExecutor(1) as thread:
        verdict = thread.submit(run_loop).result()
    if verdict.exit_code:
        raise error_for(verdict.exit_code, verdict.reason)


class _Node:
    def __init__(self, job: Job, placement: Placement) -> None:
        self._job, self._placement = job, placement
        self._coordinator: Coordinator | None = None
        if 0 in placement.local_ranks:
            self._coordinator = Coordinator(job.cluster, placement.world_size, job.identity)
        self._supervisors: list[Supervisor] = []
        self._connections: set[asyncio.Task[None]] = set()
        self._running: asyncio.Future[Any] | None = None
        self._interruption: InterruptError | None = None

    async def run(self) -> Exit:
        if self._interruption:
            raise self._interruption
        async with self._listening() as listen_host:
            for local_rank, rank in enumerate(self._placement.local_ranks):
                assignment = Assignment(
                    rank=rank,
                    local_rank=local_rank,
                    world_size=self._placement.world_size,
                    listen_host=listen_host,
                    options=self._job.options,
                )
                self._supervisors.append(Supervisor(self._job, assignment, self._dial))
            coordinating = [self._coordinator.run()] if self._coordinator else []
            self._running = asyncio.gather(*(s.run() for s in self._supervisors), *coordinating)
            try:
                verdict: Exit = (await self._running)[0]
            except asyncio.CancelledError:
                assert self._interruption
                raise self._interruption from None
        return verdict

    def interrupt(self, signal_number: int) -> None:
        name, is_first = signal.Signals(signal_number).name, self._interruption is None
        self._interruption = InterruptError(f"Stopped at once by {name}.", signal_number)
        if is_first and any(supervisor.is_working for supervisor in self._supervisors):
            logger.warning("%s: stopping after this update. Send it again to stop at once.", name)
            for supervisor in self._supervisors:
                supervisor.ask_to_stop(signal_number)
        elif self._coordinator:
            self._coordinator.fail(self._interruption)
        elif self._running:
            self._running.cancel()

    @asynccontextmanager
    async def _listening(self) -> AsyncIterator[str]:
        """Accept other nodes, if this is node0 and there are any. Yields the address in use."""
        config = self._job.cluster
        if not (self._coordinator and config.rendezvous and self._placement.has_remote_ranks):
            yield LOOPBACK
            return
        listener = listen(config.rendezvous)
        server = await asyncio.start_server(
            lambda reader, writer: self._serve(Channel(reader, writer, config.peer_timeout)),
            sock=listener,
            limit=MAX_MESSAGE_BYTES,
        )
        with closing(server):
            yield listener.getsockname()[0]

    async def _dial(self) -> Channel:
        config = self._job.cluster
        if self._coordinator is None:
            assert config.rendezvous
            return await dial(config.rendezvous, config)
        ours, theirs = [await Channel.over(end, config.peer_timeout) for end in socket.socketpair()]
        self._serve(theirs)
        return ours

    def _serve(self, channel: Channel) -> None:
        assert self._coordinator
        task = asyncio.create_task(self._coordinator.serve(channel))
        self._connections.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self._connections.discard)


@contextmanager
def _handling_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, lambda n, _: handler(n)) for number in numbers}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)
