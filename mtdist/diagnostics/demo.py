"""This module runs a small example, from raw text through two ranks to a scored translation."""

import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mtdist.cluster.net.interfaces import LOOPBACK, open_listener
from mtdist.data.toy_language import SOURCE_LANGUAGE, TARGET_LANGUAGE, write_toy_corpus
from mtdist.errors import rebuild_error

_SPLIT_SIZES = {"train": 4000, "test": 300}
_LANGUAGES = f"-s {SOURCE_LANGUAGE} -t {TARGET_LANGUAGE}"
# Without the limit, the run would go on long after it has learned so simple a language.
_TRAIN_FLAGS = (
    f"text/train {_LANGUAGES} --max-epoch 3 --cpu --cache-dir cache "
    "--distributed-world-size 2 --rendezvous-timeout 120"
)
_OUTPUTS = ("text", "cache", "node0", "node1")


def run_demo(folder: Path) -> None:
    """Run the demo in `folder`, or in a new folder inside it if any file would be replaced."""
    if taken := [name for name in _OUTPUTS if os.path.lexists(folder / name)]:
        folder = Path(tempfile.mkdtemp(prefix="demo-", dir=folder))
        print(f"{folder.parent / taken[0]} exists, so the demo writes to {folder}.")
    _announce(f"1. Writing a toy language pair: {_SPLIT_SIZES['train']:,} training sentences")
    write_toy_corpus(folder / "text", _SPLIT_SIZES)

    _announce("2. Training on two ranks, each with its own save folder; rank 0's log follows")
    with open_listener(LOOPBACK) as probe:
        address = f"tcp://{LOOPBACK}:{probe.getsockname()[1]}"
    train = f"train {_TRAIN_FLAGS} --distributed-init-method {address}"
    _run_commands(
        folder, *(f"{train} --distributed-rank {rank} --save-dir node{rank}" for rank in (0, 1))
    )

    _announce(f"3. Scoring rank 1's checkpoint on {_SPLIT_SIZES['test']} new sentences")
    _run_commands(folder, "evaluate node1/checkpoint_best.pt --test-file text/test --cpu")


def _announce(step: str) -> None:
    print(f"\n== {step}", flush=True)


def _run_commands(folder: Path, *commands: str) -> None:
    """Run mtdist commands at the same time. Only the first one's log is shown."""
    with ExitStack() as stack:
        processes: list[subprocess.Popen[Any]] = []
        for command in commands:
            if not processes:
                print(f"$ mtdist {command}", flush=True)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mtdist", *shlex.split(command)],
                cwd=folder,
                stdout=subprocess.DEVNULL if processes else None,
                start_new_session=True,  # so that Ctrl-C stops it only through `terminate`
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        # Each command has deadlines of its own.
        for process, command in zip(processes, commands, strict=True):
            if exit_code := process.wait():
                raise rebuild_error(
                    exit_code, f"The demo stopped: 'mtdist {command.split()[0]}' failed."
                )
