"""This module runs functions in forked processes: a map over many items, or one long call."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from mtdist.errors import DataError, MtdistError

Item = TypeVar("Item")
Result = TypeVar("Result")

_ITEM_TIMEOUT_SECONDS = 600


def count_cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0))


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[tuple[int, Result], None, None]:
    """Yield (worker number, result) for each item, in the order of the items.

    Each worker holds one item at a time, and has its own copy of `function`, which may keep state.
    """
    if workers == 1:
        yield from ((0, function(item)) for item in items)
        return
    busy: deque[_Worker[Item, Result]] = deque()
    with ExitStack() as stack:
        for item in items:
            finished = []
            if len(busy) < workers:
                worker = _Worker(len(busy), function)
                stack.callback(worker.stop)
            else:
                worker = busy.popleft()
                finished.append((worker.number, worker.receive()))
            worker.submit(item)  # before yielding, so that the worker runs while the caller does
            busy.append(worker)
            yield from finished
        yield from ((worker.number, worker.receive()) for worker in busy)


def call_in_worker(function: Callable[[], Result], remedy: str) -> Result:
    """Call `function` in another process, so that Ctrl-C can stop native code that ignores it.

    The call has no time limit. `remedy` tells the user what to do if the worker runs out of memory.
    """

    def call(_: None) -> Result | MtdistError:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        try:
            return function()
        except MtdistError as error:
            return error

    worker = _Worker(0, call)
    try:
        worker.submit(None)
        result = worker.receive(timeout=None, remedy=remedy)
    finally:
        worker.stop()
    if isinstance(result, MtdistError):
        raise result
    return result


class _Worker(Generic[Item, Result]):
    """A worker is a forked process that applies `function` to each item that it is sent."""

    def __init__(self, number: int, function: Callable[[Item], Result]) -> None:
        self.number = number
        context = multiprocessing.get_context("fork")
        self._pipe, child_end = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(function, child_end, self._pipe), daemon=True
        )
        self._process.start()
        child_end.close()

    def submit(self, item: Item) -> None:
        with suppress(ConnectionError):  # `receive` reports a dead worker
            self._pipe.send(item)

    def receive(
        self, timeout: float | None = _ITEM_TIMEOUT_SECONDS, remedy: str = "use fewer --workers"
    ) -> Result:
        with suppress(EOFError, OSError):
            if self._pipe.poll(timeout):
                result: Result = self._pipe.recv()
                return result
        raise DataError(
            f"A worker (process {self._process.pid}) died or stopped answering. "
            f"If memory ran out, {remedy}."
        )

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _serve(function: Callable[[Any], Any], pipe: Connection, parent_end: Connection) -> None:
    parent_end.close()  # or the parent's death would not close the pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with suppress(EOFError, OSError):
        while True:
            pipe.send(function(pipe.recv()))
