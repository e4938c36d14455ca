"""One rank's supervisor: it runs a fresh worker for each generation that the coordinator calls."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from mtdist.cluster.channel import Channel, ChannelLostError, NotMtdistError
from mtdist.cluster.messages import Abort, Assignment, Exit, Hello, Restart, Start
from mtdist.cluster.worker_process import WorkerProcess
from mtdist.config.cluster import ClusterConfig
from mtdist.config.options import Values
from mtdist.errors import ClusterError, InterruptError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    worker_module: str
    """Run as `python -m`; it calls `worker_side.supervised`."""
    options: Values
    """Handed to each worker on this node."""
    identity: Mapping[str, str]
    """What must be the same on every node."""
    environment: Mapping[str, str]
    """Defaults for the workers' environment variables."""
    cluster: ClusterConfig


class Supervisor:
    def __init__(
        self, job: Job, assignment: Assignment, dial: Callable[[], Awaitable[Channel]]
    ) -> None:
        self._job, self._assignment, self._dial = job, assignment, dial
        self._worker: WorkerProcess | None = None
        self._stop_signal: int | None = None

    @property
    def is_working(self) -> bool:
        return self._worker is not None and self._worker.is_connected

    def ask_to_stop(self, signal_number: int) -> None:
        """Have the run save at the next update boundary, and end."""
        self._stop_signal = signal_number
        if self._worker:
            self._worker.send_signal(signal_number)

    async def run(self) -> Exit:
        while True:
            channel = await self._dial()
            channel.send(Hello(rank=self._assignment.rank, identity=dict(self._job.identity)))
            try:
                while isinstance(verdict := await self._run_generation(channel), Restart):
                    self._note_setback(verdict.reason)
                return verdict
            except NotMtdistError:
                raise ClusterError(
                    f"The program at {self._job.cluster.rendezvous} is not mtdist's rank 0. "
                    "Check the address, or choose another port."
                ) from None
            except ChannelLostError as error:
                self._note_setback(f"lost rank 0 ({error}). Waiting for it to come back.")
            finally:
                await channel.close()

    async def _run_generation(self, channel: Channel) -> Restart | Exit:
        job = self._job
        async with WorkerProcess.spawn(job.worker_module, job.environment, job.cluster) as worker:
            self._worker = worker
            worker.send(self._assignment)
            reporting = asyncio.create_task(self._report(worker, channel))
            try:
                while True:
                    match await channel.receive():
                        case Start() as start:
                            worker.start(self._with_addresses(start, channel))
                        case Abort():
                            worker.abort()
                        case Restart() | Exit() as verdict:
                            return verdict
            finally:
                reporting.cancel()
                self._worker = None

    async def _report(self, worker: WorkerProcess, channel: Channel) -> None:
        channel.send(await worker.outcome(on_ready=channel.send))

    def _with_addresses(self, start: Start, channel: Channel) -> Start:
        """Rank 0's workers are wherever this supervisor reached the coordinator."""
        node0 = channel.peer_host or self._assignment.listen_host.replace("0.0.0.0", "127.0.0.1")
        return start.model_copy(update={"store_host": node0, "peer_host": start.peer_host or node0})

    def _note_setback(self, what: str) -> None:
        if self._stop_signal:
            message = "Interrupted, but a rank failed before the run could save."
            raise InterruptError(message, self._stop_signal)
        if self._assignment.local_rank == 0:
            logger.warning(what)
