"""This module runs one node's part of a job: its supervisors and, on node0, the coordinator."""

import asyncio
import logging
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import Any

from mtdist.cluster.coordinator.acceptor import ConnectionAcceptor
from mtdist.cluster.coordinator.coordinator import Coordinator
from mtdist.cluster.job import Job
from mtdist.cluster.nccl import find_obsolete_variables
from mtdist.cluster.net.channel import Channel
from mtdist.cluster.net.interfaces import LOOPBACK, choose_interface
from mtdist.cluster.net.messages import MAX_MESSAGE_BYTES, Assignment, Exit
from mtdist.cluster.net.rendezvous import connect_to_node0, listen
from mtdist.cluster.signals import SIGNAL_POLL_SECONDS, describe_signalled_node, list_stop_signals
from mtdist.cluster.supervisor.supervisor import Supervisor
from mtdist.errors import InterruptError, rebuild_error

logger = logging.getLogger(__name__)

_DUPLICATE_SIGNAL_SECONDS = 0.5


def launch(job: Job) -> str:
    """Run the job to its end and return rank 0's result, or raise the error that ended it."""
    if job.placement.world_size > 1:
        choose_interface(job.cluster.socket_ifname, LOOPBACK)  # fails early on a wrong name
        for note in find_obsolete_variables():
            logger.info(note)
    loop, node = asyncio.new_event_loop(), _Node(job)

    def run_loop() -> Exit:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(node.run())

    def on_signal(signal_number: int) -> None:
        with suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(node.interrupt, signal_number)

    # On a thread of its own, the loop cannot clash with the caller's, such as Jupyter's.
    with (
        _handle_signals(list_stop_signals(), on_signal),
        _handle_signals([signal.SIGTSTP], node.pause),
        ThreadPoolExecutor(1) as thread,
    ):
        running = thread.submit(run_loop)
        while not wait([running], SIGNAL_POLL_SECONDS).done:
            pass
    decision = running.result()
    if decision.exit_code:
        raise rebuild_error(decision.exit_code, decision.reason)
    return decision.reason


class _Node:
    """A node runs its supervisors in one event loop, and passes signals on to them."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._coordinator = Coordinator(job) if 0 in job.placement.local_ranks else None
        self._acceptor = (
            ConnectionAcceptor(job, self._coordinator.membership) if self._coordinator else None
        )
        self._supervisors: list[Supervisor] = []
        self._running: asyncio.Future[Any] | None = None
        self._interruption: InterruptError | None = None
        self._interrupted_at = 0.0

    async def run(self) -> Exit:
        if self._interruption:
            raise self._interruption
        placement = self._job.placement
        async with self._accept_connections():
            for local_rank, rank in enumerate(placement.local_ranks, placement.first_local_rank):
                assignment = Assignment(
                    rank=rank,
                    local_rank=local_rank,
                    world_size=placement.world_size,
                    options=self._job.options,
                    facts=dict(self._job.facts),
                )
                supervisor = Supervisor(self._job, assignment, self._connect, self._stop_at_once)
                self._supervisors.append(supervisor)
            coordinating = [self._coordinator.run()] if self._coordinator else []
            self._running = asyncio.gather(*(s.run() for s in self._supervisors), *coordinating)
            try:
                decision: Exit = (await self._running)[0]
            except asyncio.CancelledError:
                assert self._interruption
                raise self._interruption from None
        return decision

    def interrupt(self, signal_number: int) -> None:
        """Ask the workers to save and stop. On a second signal, stop at once."""
        # A closing terminal sends SIGHUP twice, and `timeout` signals a process and then its group.
        is_duplicate = (
            signal_number == signal.SIGHUP
            or time.monotonic() - self._interrupted_at < _DUPLICATE_SIGNAL_SECONDS
        )
        if self._interruption and is_duplicate:
            return
        self._interrupted_at = time.monotonic()
        name, is_first = signal.Signals(signal_number).name, self._interruption is None
        message = f"Stopped at once by {name}."
        if (placement := self._job.placement).rendezvous:
            message += " " + describe_signalled_node(placement.local_ranks[0], socket.gethostname())
        self._interruption = InterruptError(message, signal_number)
        if is_first and any(supervisor.is_working for supervisor in self._supervisors):
            logger.warning("%s: stopping after this update. Send it again to stop at once.", name)
            for supervisor in self._supervisors:
                supervisor.ask_to_stop(signal_number)
        else:
            self._stop_at_once()

    def pause(self, signal_number: int) -> None:
        """Handle Ctrl-Z: suspend the workers and then this process, until `fg` or `bg`."""
        for supervisor in self._supervisors:
            supervisor.signal_worker(signal.SIGSTOP)
        handler = signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
        signal.signal(signal_number, handler)
        for supervisor in self._supervisors:
            supervisor.signal_worker(signal.SIGCONT)

    def _stop_at_once(self) -> None:
        assert self._interruption
        if self._coordinator:
            self._coordinator.membership.fail(self._interruption)
        elif self._running:
            for supervisor in self._supervisors:
                supervisor.report_stopped(self._interruption)
            self._running.cancel()

    @asynccontextmanager
    async def _accept_connections(self) -> AsyncIterator[None]:
        """Listen for other nodes during the block, if this is node0 of a multi-node job."""
        acceptor, address = self._acceptor, self._job.placement.rendezvous
        if not (acceptor and address):
            yield
            return
        listener, peer_timeout = listen(address), self._job.cluster.peer_timeout
        server = await asyncio.start_server(
            lambda reader, writer: acceptor.accept(Channel(reader, writer, peer_timeout)),
            sock=listener,
            limit=MAX_MESSAGE_BYTES,
        )
        with closing(server):
            yield

    async def _connect(self, is_returning: bool) -> Channel:
        """Open a channel to the coordinator: over TCP, or on node0 over a socket pair."""
        config, address = self._job.cluster, self._job.placement.rendezvous
        if self._acceptor is None:
            assert address
            credentials, advice = self._job.credentials, self._job.explain_how_to_start(0)
            return await connect_to_node0(
                address, config, credentials, advice, is_returning=is_returning
            )
        ours, theirs = [
            await Channel.from_socket(end, config.peer_timeout) for end in socket.socketpair()
        ]
        self._acceptor.accept(theirs)
        return ours


@contextmanager
def _handle_signals(numbers: Sequence[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Install `handler` during the block. Only the main thread can, so others do nothing."""
    numbers = numbers if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, lambda n, _: handler(n)) for number in numbers}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)
