"""These tests cover how long idle OpenMP threads spin."""

import os
import re
import sys

import pytest

from mtdist.model.cpu import threads as cpu_threads

NAMES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    """Remove the variables that importing mtdist has set in the test's own process."""
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in NAMES})


@pytest.mark.parametrize("name", NAMES)
def test_a_users_own_setting_stands_alone(name):
    os.environ[name] = "theirs"
    cpu_threads.shorten_spinning()
    assert {name: os.environ[name] for name in NAMES if name in os.environ} == {name: "theirs"}


def test_openmp_starts_with_a_short_spin(processes):
    shown = {"OMP_DISPLAY_ENV": "verbose"}
    program = processes.start(sys.executable, "-c", "import mtdist, torch", env=shown).finish()
    assert re.search(r"GOMP_SPINCOUNT = '100'", program.stderr)


@pytest.mark.slow
def test_openmp_gets_more_threads_than_cpus_if_torch_came_first(processes, unbroken):
    code = (
        "import os, sys, time, psutil, torch, mtdist\n"
        "wanted = psutil.Process().num_threads() + len(os.sched_getaffinity(0)) + 1\n"
        "mtdist.Translator(sys.argv[1], cpu=True)\n"
        "while psutil.Process().num_threads() < wanted: time.sleep(0.01)\n"
    )
    assert processes.start(sys.executable, "-c", code, unbroken / "checkpoint_last.pt").finish()
