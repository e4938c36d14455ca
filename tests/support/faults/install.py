"""This module patches faults into a worker, so that mtdist itself needs no hooks for tests."""

import itertools
import os
import pkgutil
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

import mtdist.checkpoint.folder
import mtdist.cluster.worker.backend
import mtdist.training.precision
from mtdist.model.native.transformer import Transformer
from mtdist.training.saving.saver import Saver
from mtdist.training.step import TrainingStep
from tests.support.faults import fake_nccl
from tests.support.processes import wait_until


def install(
    nccl=None,
    step=None,
    at_updates=(),
    once=False,
    save=None,
    memory=None,
    compiler=None,
    pause=None,
    seconds_per_pass=0,
    on_request=None,
    precisions=None,
    torch_version=None,
    patches=None,
):
    """Patch this worker. Each argument asks for one kind of fault.

    nccl: pretend to have NCCL, with these arguments for `fake_nccl.install`; or "real",
        to let torch try its own on the CPU.
    step: the name of what goes wrong in the steps that follow `at_updates` finished updates.
    save: the name of what goes wrong while the checkpoints of `at_updates` are written.
    once: only the first worker to reach that update meets the fault.
    memory: arguments for `_run_out_of_memory`.
    compiler: the backend of `torch.compile`.
    pause: seconds by which to delay the first call of each function, by its dotted name.
    seconds_per_pass: how much longer each forward pass takes.
    on_request: a path prefix. Pretend to have NCCL, and meet FAULT when `PREFIX FAULT` is a file.
    precisions: the precisions that the device reports as fast.
    torch_version: the version of torch that the worker reports.
    patches: further functions to call, by their dotted names, each with its keyword arguments.
    """
    for name, arguments in (patches or {}).items():
        pkgutil.resolve_name(name)(**arguments)
    if on_request:
        nccl = {"requested": partial(_take_request, on_request)}
        _during_saves(_die_halfway, lambda _: _take_request(on_request, ["kill during a save"]))
    if torch_version:
        mtdist.cluster.worker.backend.get_library_versions = lambda device: {"torch": torch_version}
    if nccl is not None:
        mtdist.cluster.worker.backend.explain_missing_nccl = lambda device: None
    if isinstance(nccl, dict):
        fake_nccl.install(**nccl)
    if precisions:
        usual = [precision for precision in precisions if precision != "int8"]
        mtdist.training.precision.list_fast_precisions = lambda device: usual
        mtdist.training.precision.has_fast_int8 = lambda device: "int8" in precisions
    if step:
        _before_steps(_STEP_FAULTS[step], _is_due(at_updates, once))
    if save:
        _during_saves(_SAVE_FAULTS[save], _is_due(at_updates, once))
    if seconds_per_pass:
        forward = Transformer.forward
        Transformer.forward = lambda *inputs: time.sleep(seconds_per_pass) or forward(*inputs)
    if compiler:
        torch.compile = partial(torch.compile, backend=compiler)
    if memory:
        _run_out_of_memory(**memory)
    for name, seconds in (pause or {}).items():
        _pause(name, seconds)


def claim_a_gpu():
    real = mtdist.cluster.worker.backend.Ready
    mtdist.cluster.worker.backend.Ready = lambda **fields: real(**fields | {"has_gpu": True})


def _take_request(prefix, faults):
    for fault in faults:
        with suppress(FileNotFoundError):
            Path(f"{prefix} {fault}").unlink()
            return fault
    return None


def _is_due(at_updates, once):
    def is_due(updates):
        marker = Path("fault-was-met")
        if due := updates in at_updates and not (once and marker.exists()):
            marker.touch()
        return due

    return is_due


def _before_steps(fault, is_due):
    real_step, real_save, savers = TrainingStep.__call__, Saver.save, set()

    def step(self, *arguments):
        if is_due(self.state.train_state.num_updates):
            for saver in savers:  # so that a test knows which checkpoint a restart will find
                saver.finish()
            fault(self)
        return real_step(self, *arguments)

    TrainingStep.__call__ = step
    Saver.save = lambda self, *arguments: (savers.add(self), real_save(self, *arguments))


def _during_saves(fault, is_due):
    real_write = mtdist.checkpoint.folder.write_checkpoint

    def write(checkpoint, path, **options):
        if is_due(checkpoint.training.train_state["num_updates"]):
            fault(lambda: real_write(checkpoint, path, **options), path)
        else:
            real_write(checkpoint, path, **options)

    mtdist.checkpoint.folder.write_checkpoint = write


def _die_halfway(write, path):
    write()
    os.truncate(path, path.stat().st_size // 2)
    os.kill(os.getpid(), signal.SIGKILL)


def _write_when_told(write, _):
    print("holding the save", flush=True)
    wait_until(Path("go-on").exists, lambda: "the file go-on")
    write()


def _run_out_of_memory(tokens, during="forward", after_passes=0):
    """Make each pass of more than `tokens` padded tokens ask the allocator for too much."""
    real_forward, passes = Transformer.forward, itertools.count()

    def exhaust(*_):
        torch.empty(2**60, dtype=torch.uint8)

    def forward(self, batch, *arguments):
        size = max(side.is_token.numel() for side in (batch.source, batch.decoder_input))
        is_too_big = next(passes) >= after_passes and size > tokens
        if is_too_big and during == ("forward" if self.training else "validation"):
            exhaust()
        if is_too_big and during == "backward" and self.training:
            # Halfway, when some gradients are already on their way.
            self.encoder.register_forward_hook(
                lambda _, __, out: out.register_hook(exhaust) and None
            )
        return real_forward(self, batch, *arguments)

    Transformer.forward = forward


def _pause(name, seconds):
    owner, attribute = pkgutil.resolve_name(name.rpartition(".")[0]), name.rpartition(".")[2]
    real = getattr(owner, attribute)

    def delayed(*arguments, **options):
        setattr(owner, attribute, real)
        print(f"pausing in {attribute}", flush=True)
        time.sleep(seconds)
        return real(*arguments, **options)

    setattr(owner, attribute, delayed)


def _poison_next_gradient(step):
    gradients = step.state.gradients

    def add(loss, **options):
        del gradients.add
        gradients.add(loss * torch.nan, **options)

    gradients.add = add


def _nudge(vector):
    """Change `vector` by one bit, in so many places that a step cannot round them all away."""
    vector[:999] = torch.nextafter(vector[:999], torch.tensor(9.0))


def _await_regroup(step):
    print("awaiting a regroup", flush=True)
    wait_until(lambda: step.supervisor.wants_regroup, lambda: "no regroup")


def _show_timeouts(_):
    groups = torch.distributed.distributed_c10d._world.pg_map
    backends = (group._get_backend(torch.device("cpu")) for group in groups)
    print("timeouts:", [backend.options._timeout.total_seconds() for backend in backends])


def _raise(error):
    raise error


def _wait_for_signal(number):
    """Signal the supervisor, as a user would, and hold the step until the signal arrives here."""
    arrived, handler = threading.Event(), signal.getsignal(number)
    signal.signal(number, lambda *arguments: (handler(*arguments), arrived.set()))
    os.kill(os.getppid(), number)
    assert arrived.wait(60)


_STEP_FAULTS = {
    "nan": _poison_next_gradient,
    "bug": lambda _: _raise(ZeroDivisionError("a bug in the step")),
    "out of memory": lambda _: _raise(torch.OutOfMemoryError("CUDA out of memory")),
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda _: (print("hanging", flush=True), threading.Event().wait(600)),
    "hold": lambda _: (print("holding", flush=True), wait_until(Path("go-on").exists, str)),
    "await regroup": _await_regroup,
    "show timeouts": _show_timeouts,
    "sigterm": lambda _: _wait_for_signal(signal.SIGTERM),
    "sigint": lambda _: _wait_for_signal(signal.SIGINT),
    "drifting weight": lambda step: _nudge(step.state.parameters.masters[0]),
    "drifting moment": lambda step: _nudge(step.state.optimizer.moments["exp_avg_sq"][0]),
}
_SAVE_FAULTS = {"kill": _die_halfway, "hold": _write_when_told}
