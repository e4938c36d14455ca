"""This module sorts the tests into tiers, and holds the fixtures that they all share.

pytest -m unit         the tests that run in pytest's own process
pytest -m processes    the tests that start processes, through the fixture of that name
pytest                 both of these, as CI runs them
pytest --all           also the tests and cases that are marked `slow`
"""

import gc
import os
import signal
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from mtdist.config.commands.preprocess import PreprocessConfig
from mtdist.config.parsing.resolve import resolve
from mtdist.data.databin.preprocess import preprocess
from mtdist.data.toy_language import write_toy_corpus
from tests.support.fork_server import ForkServer
from tests.support.in_process import InProcessRuns
from tests.support.processes import ENVIRONMENT, ROOT, Processes
from tests.support.requirements import unavailable
from tests.support.runs import Runs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

# Under nohup or in a script's background job these are ignored, and the processes that the tests
# signal would inherit that. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_configure(config):
    """Keep every test, and each process that it starts, out of the user's own cache."""
    folder = tempfile.TemporaryDirectory(prefix="mtdist-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["XDG_CACHE_HOME"] = ENVIRONMENT["XDG_CACHE_HOME"] = folder.name
    # The tests of real models turn this off again, in processes of their own.
    os.environ["HF_HUB_OFFLINE"] = ENVIRONMENT["HF_HUB_OFFLINE"] = "1"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests and cases")
    parser.addoption("--no-fork", action="store_true", help="start each command in a new Python")


@pytest.hookimpl(tryfirst=True)  # before pytest applies -m
def pytest_collection_modifyitems(config, items):
    """Mark each test with its tier, and leave out the slow ones unless --all is given."""
    for item in items:
        if not item.get_closest_marker("fairseq"):
            item.add_marker("processes" if "fork_server" in item.fixturenames else "unit")
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    # The longest go first, so that no test process is left to finish one of them alone.
    items.sort(key=lambda item: not item.get_closest_marker("timeout"))


def pytest_collection_finish():
    """Spare every later garbage collection the million objects that the imports have made."""
    gc.freeze()


def pytest_runtest_setup():
    """Undo a library's change to the number of threads, on which rounding depends."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def test_data():
    folder = Path(os.environ.get("MTDIST_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        unavailable(f"no test data at {folder}; set MTDIST_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def golden(test_data):
    """Return the folder of data, models and output that real fairseq 0.12.2 wrote."""
    return test_data / "fairseq-golden"


@pytest.fixture(scope="session")
def toy_text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy-text")
    write_toy_corpus(folder, {"train": 300, "valid": 40, "test": 20})
    return folder


@pytest.fixture(scope="session")
def toy_bin(toy_text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy-bin")
    options = {f"{split}pref": str(toy_text / split) for split in ("train", "valid", "test")}
    options |= {"s": "en", "t": "xx", "spm_vocab_size": 120, "joined_dictionary": True}
    preprocess(resolve(PreprocessConfig, [], options | {"destdir": folder}))
    return folder


@pytest.fixture(scope="session")
def fork_server(pytestconfig):
    with closing(ForkServer(ENVIRONMENT)) as server:
        yield None if pytestconfig.getoption("--no-fork") else server


@pytest.fixture
def processes(request, tmp_path, fork_server):
    may_fork = not request.node.get_closest_marker("no_fork")
    with Processes(tmp_path, fork_server if may_fork else None) as started:
        yield started


@pytest.fixture
def runs(processes, toy_bin):
    return Runs(processes, toy_bin)


@pytest.fixture
def in_process(tmp_path, toy_bin):
    return InProcessRuns(tmp_path, toy_bin)


@pytest.fixture(scope="session")
def run_once(toy_bin, tmp_path_factory):
    """Return a function that trains on one rank and returns the save folder, for tests to share."""

    def run(*flags):
        folder = tmp_path_factory.mktemp("reference")
        InProcessRuns(folder, toy_bin).alone(*flags).finish()
        return folder / "run"

    return run


@pytest.fixture(scope="session")
def unbroken(run_once):
    """Return the save folder of the standard run, which every other way to run it must equal."""
    return run_once("--update-freq", 2)
