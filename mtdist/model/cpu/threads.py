"""This module keeps torch's CPU threads from spinning while they wait for each other.

By default an OpenMP thread spins for milliseconds before it sleeps. If another program shares the
cores, the spinning thread holds the core that the awaited thread needs, at each of thousands of
small operations. How a thread waits does not change any result.
"""

import ctypes
import os
import sys
import threading
from functools import cache

# A longer spin costs a busy machine more than it gains an idle one. Only libgomp reads the count.
_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "100"}


def shorten_spinning() -> None:
    """Set OpenMP's defaults for this process and its children, unless the user has set them."""
    if not _ENVIRONMENT.keys() & os.environ.keys():
        os.environ.update(_ENVIRONMENT)


# OpenMP reads the environment only once, when torch loads it.
_IS_TOO_LATE = "torch" in sys.modules and not _ENVIRONMENT.keys() & os.environ.keys()


@cache
def shorten_spinning_after_import() -> None:
    """Shorten the spinning in a program that imported torch before mtdist.

    GNU's OpenMP cuts its spin to 100 rounds while it has more threads than there are CPUs (see
    GOMP_SPINCOUNT in its manual), so this function starts a team of threads that sleep forever.
    """
    if not _IS_TOO_LATE:
        return
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:  # torch was built with another runtime
        return

    def hold_team() -> None:
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, openmp.omp_get_num_procs() + 1, 0)
        threading.Event().wait()  # the team would end with this thread

    threading.Thread(target=hold_team, name="mtdist-openmp", daemon=True).start()
