import multiprocessing
import os
import signal
import sys

import pytest

from mtdist import DataError
from mtdist.data.parallel import ordered_map
from tests.support.processes import is_running, wait_until


def test_workers_run_at_once_and_results_keep_their_order():
    all_three = multiprocessing.get_context("fork").Barrier(3, timeout=60)

    def square(number):
        all_three.wait()
        return number**2

    assert list(ordered_map(square, range(6), 3)) == [(n % 3, n**2) for n in range(6)]


def test_a_killed_worker_is_a_clear_error():
    def die_at_three(number):
        if number == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(DataError, match=r"died or stopped answering.*fewer --workers"):
        list(ordered_map(die_at_three, range(9), 2))
    assert not multiprocessing.active_children()


def test_workers_do_not_outlive_a_killed_parent(processes):
    program = (
        "import itertools; from mtdist.data.parallel import ordered_map\n"
        "for _ in ordered_map(abs, itertools.count(), 3): pass"
    )
    parent = processes.start(sys.executable, "-c", program)
    wait_until(lambda: len(parent.children()) == 3, lambda: parent.output)
    workers = parent.children()
    parent.popen.kill()
    assert wait_until(lambda: not any(map(is_running, workers)), lambda: str(workers))
