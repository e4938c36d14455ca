"""Faults for a worker to meet. They are patched in from here, so that the product has no hooks."""

import os
import signal
import threading
from pathlib import Path

import torch

import mtdist.cluster.backend
import mtdist.model.device
from mtdist.training.gradients import ReplicatedGradients
from mtdist.training.step import TrainingStep
from tests.support.faults import fake_nccl


def install(nccl=None, step=None, at_updates=(), once=False, precisions=None, torch_version=None):
    """
    nccl: pretend to have NCCL, with these arguments for `fake_nccl.install`; or "real",
        to let torch try its own on the CPU.
    step: the name of what goes wrong in the steps that follow `at_updates` finished updates.
    once: only the first worker to get there meets it.
    precisions: what the device claims to be fast in.
    torch_version: what torch claims to be.
    """
    if torch_version:
        mtdist.cluster.backend.library_versions = lambda device: {"torch": torch_version}
    if nccl is not None:
        mtdist.cluster.backend.why_no_nccl = lambda device: None
    if isinstance(nccl, dict):
        fake_nccl.install(**nccl)
    if precisions:
        mtdist.model.device.fast_precisions = lambda device: precisions
    if step:
        _before_steps(_STEP_FAULTS[step], at_updates, once)


def _before_steps(fault, at_updates, once):
    real_step, marker = TrainingStep.__call__, Path("fault-was-met")

    def step(self, micro_batches, progress):
        if progress.num_updates in at_updates and not (once and marker.exists()):
            marker.touch()
            fault()
        return real_step(self, micro_batches, progress)

    TrainingStep.__call__ = step


def _poison_next_gradient():
    real_add = ReplicatedGradients.add

    def add(self, loss, **options):
        ReplicatedGradients.add = real_add
        real_add(self, loss * torch.nan, **options)

    ReplicatedGradients.add = add


def _raise(error):
    raise error


def _wait_for_signal(number):
    """Has the supervisor signalled, as a user would, and holds the step until it is passed on."""
    arrived, handler = threading.Event(), signal.getsignal(number)
    signal.signal(number, lambda *arguments: (handler(*arguments), arrived.set()))
    os.kill(os.getppid(), number)
    assert arrived.wait(60)


_STEP_FAULTS = {
    "nan": _poison_next_gradient,
    "bug": lambda: _raise(ZeroDivisionError("a bug in the step")),
    "out of memory": lambda: _raise(torch.OutOfMemoryError("CUDA out of memory")),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: (print("hanging", flush=True), threading.Event().wait(600)),
    "sigterm": lambda: _wait_for_signal(signal.SIGTERM),
    "sigint": lambda: _wait_for_signal(signal.SIGINT),
}
