"""This module runs `mtdist train` on one rank in the test's own process.

The command and the worker are the real ones, so the log, the records, the save folder and the
errors are too. Only the supervisor between them is left out: a test of restarts, signals or several
ranks needs `Runs`. To inject a fault here, use `monkeypatch`.
"""

import gc
import io
import logging
import os
import signal
import sys
import time
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import torch

import mtdist
from mtdist.cli.main import main
from mtdist.cluster.net.messages import Assignment, Start, decode, encode
from mtdist.training import worker
from mtdist.training.result import RESULT_FILE_VARIABLE
from tests.support.runs import RECIPE


@dataclass(frozen=True)
class FinishedCommand:
    """This is a command's outcome, with the members of a `Process` that tests read."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    def finish(self, exit_code=0):
        """Check the exit code, and return this object."""
        assert self.exit_code == exit_code, self.output
        return self


class InProcessRuns:
    """This class offers the one-rank part of `Runs`. Each call returns when its run has ended."""

    def __init__(self, folder, data):
        self.folder, self.data = folder, data

    def alone(self, *flags, save_dir="run"):
        """Run the standard recipe on `self.data`, with further flags."""
        return self.train(self.data, "--config", RECIPE, "--save-dir", save_dir, *flags)

    def train(self, *arguments):
        """Run `mtdist train` with exactly these arguments, in `self.folder`."""
        stdout, stderr, exit_code = io.StringIO(), io.StringIO(), 0
        argv = ["mtdist", "train", *map(str, arguments)]
        with (
            chdir(self.folder),
            _restoring_global_state(),
            mock.patch.multiple(sys, argv=argv, stdout=stdout, stderr=stderr),
            mock.patch("mtdist.training.commands.train.launch", _run_worker),
        ):
            try:
                main()
            except SystemExit as request:
                exit_code = request.code
        gc.collect()  # which closes the run's files, and so unlocks its save folder
        return FinishedCommand(exit_code, stdout.getvalue(), stderr.getvalue())

    def call(self, *files, **options):
        """Call `mtdist.train` with this config, in `self.folder`, and return its result."""
        with (
            chdir(self.folder),
            _restoring_global_state(),
            mock.patch("mtdist.training.commands.train.launch", _run_worker),
        ):
            result = mtdist.train(mtdist.load_config(*files, **options))
        gc.collect()
        return result


@contextmanager
def _restoring_global_state():
    """Hide the tests' logging setup, and put back what a command or a worker sets for good."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(logging.root, "handlers", []))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(logging.root.setLevel, logging.root.level)
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(gc.set_threshold, *gc.get_threshold())
        stack.callback(torch.set_flush_denormal, False)
        yield


def _run_worker(job):
    assert job.placement.world_size == 1, "several ranks need real processes"
    with (
        mock.patch.object(worker, "supervised", return_value=nullcontext(_DirectLink(job))),
        mock.patch.dict(os.environ, {RESULT_FILE_VARIABLE: job.environment[RESULT_FILE_VARIABLE]}),
    ):
        worker.main()


class _DirectLink:
    """This stand-in for `SupervisorLink` starts the worker at once and never stops it."""

    wants_regroup, stop_signal, result, get_status = False, 0, "", None

    def __init__(self, job):
        assignment = Assignment(
            rank=0, local_rank=0, world_size=1, options=job.options, facts=dict(job.facts)
        )
        self.assignment = decode(encode(assignment))  # the worker gets the options as JSON
        self._on_status, self._started = job.on_status, time.monotonic()

    @property
    def seconds(self):
        return time.monotonic() - self._started

    def wait_for_start(self, ready):
        return Start(attempt=1, rank=0, world_size=1, backend="gloo", reason="", store_port=None)

    def send(self, message):
        pass

    def heartbeat(self, *, at_once=False):
        if self.get_status:
            self._on_status(self.get_status())

    def writing_checkpoint(self):
        return nullcontext()
