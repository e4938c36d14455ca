"""Tests that drive real fairseq. `scripts/test.sh --fairseq` installs it and runs them."""

import os
from pathlib import Path

import pytest

from tests.support.processes import ROOT


class Fairseq:
    """Runs real fairseq in the test's folder, to its end or to the deadline of every process."""

    def __init__(self, environment, processes):
        self._programs, self._processes = environment / "bin", processes

    def __call__(self, command, *arguments, **options):
        """`fairseq("train", ...)` runs fairseq-train, and returns the finished process."""
        return self._run(f"fairseq-{command}", *arguments, **options)

    def python(self, *arguments, **options):
        return self._run("python", *arguments, **options)

    def _run(self, program, *arguments, exit_code=0, **options):
        process = self._processes.start(self._programs / program, *arguments, **options)
        return process.finish(exit_code)


@pytest.fixture(scope="session")
def fairseq_environment():
    folder = Path(os.environ.get("MTDIST_FAIRSEQ_ENV", ROOT / ".venv-fairseq")).absolute()
    if not (folder / "bin" / "fairseq-train").exists():
        pytest.fail(f"no fairseq in {folder}; run scripts/fairseq_env.sh or set MTDIST_FAIRSEQ_ENV")
    return folder


@pytest.fixture
def fairseq(fairseq_environment, processes):
    return Fairseq(fairseq_environment, processes)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.fairseq)
