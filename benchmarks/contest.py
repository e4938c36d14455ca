"""This module holds what the comparisons with fairseq share: the task and the timing.

A shared machine's speed drifts from minute to minute. So all trainers of a comparison are started
once and kept frozen, and each in turn is thawed for a few updates. A round gives one ratio.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.processes import MTDIST, ROOT, Process, Processes, wait_until

SHAPES = {
    "tiny": "--arch transformer --encoder-layers 4 --decoder-layers 4 --encoder-embed-dim 128 "
    "--encoder-ffn-embed-dim 256 --encoder-attention-heads 4 --decoder-attention-heads 4",
    "iwslt": "--arch transformer_iwslt_de_en",
}
RECIPE = (
    "--share-all-embeddings --dropout 0.3 --optimizer adam --adam-betas (0.9,0.98) --lr 0.0005 "
    "--lr-scheduler inverse_sqrt --warmup-updates 2000 --label-smoothing 0.1 --max-tokens 4096 "
    "--criterion label_smoothed_cross_entropy --no-save --disable-validation --log-format json "
    "--log-interval 1"
)
MTDIST_TRAIN = (*MTDIST, "train")
TURN_SECONDS = 900


def make_parser(description: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("raw", type=Path, help="Multi30k's data/task1/raw")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--fairseq-env", type=Path, default=ROOT / ".venv-fairseq")
    return parser


def make_fairseq_command(environment: Path, name: str, *, on_gpu: bool = False) -> list[str]:
    program = environment.absolute() / "bin" / f"fairseq-{name}"
    if not program.exists():
        sys.exit(f"There is no {program}: run scripts/fairseq_env.sh.")
    if not on_gpu:
        return [str(program), "--cpu", "--num-workers", "0"]  # they would share the one core
    probe = [program.with_name("python"), "-c", "import torch; torch.ones(1).cuda()"]
    if subprocess.run(probe, capture_output=True, timeout=300).returncode:
        sys.exit(f"The torch in {environment} cannot use the GPU, so fairseq would not.")
    return [str(program)]


def preprocess(raw: Path, processes: Processes) -> Path:
    raw = raw.absolute()
    flags = "-s en -t de --spm-vocab-size 8000 --joined-dictionary".split()
    texts = ["--trainpref", raw / "train", "--validpref", raw / "val"]
    processes.mtdist("preprocess", *flags, *texts).finish()
    return processes.folder / "data-bin"


def pick_cores(count: int) -> list[int]:
    return sorted(os.sched_getaffinity(0))[-count:]


def describe_cpu() -> str:
    facts = Path("/proc/cpuinfo").read_text()
    found = [re.search(rf"^{key}\s*: (.*)", facts, re.M) for key in ("model name", "cpu family")]
    return "{} (family {})".format(*(match[1] for match in found)) if all(found) else "this CPU"


def format_spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def report_ratios(ratios: list[float], target: float, meaning: str) -> bool:
    """Print the ratios of all rounds, and return whether their median meets the target."""
    is_met = statistics.median(ratios) >= target
    print(f"{format_spread(ratios, '.2f')} {meaning}: {target}x {'met' if is_met else 'MISSED'}")
    return is_met


class Trainer:
    """A trainer is timed by when its log lines appear, so that all programs are judged alike."""

    def __init__(self, *nodes: Process) -> None:
        """Time these processes by the log of the first."""
        self._log, self._processes = nodes[0], nodes
        self._seen, self._seconds, self._thawed_at = 0, 0.0, time.perf_counter()
        self.updates: list[tuple[float, float]] = []
        """Each update has its end time, not counting time spent frozen, and its target tokens."""

    def thaw(self) -> None:
        self._signal(psutil.Process.resume)
        self._thawed_at = time.perf_counter()

    def freeze(self) -> None:
        self._signal(psutil.Process.suspend)
        self._seconds += time.perf_counter() - self._thawed_at

    def count_updates(self) -> int:
        assert all(process.popen.poll() is None for process in self._processes), self.output
        text, now = self._log.stdout, self._seconds + time.perf_counter() - self._thawed_at
        start, self._seen = self._seen, text.rfind("\n") + 1
        for stats in re.findall(r"\| train_inner \| (.*)", text[start : self._seen]):
            self.updates.append((now, float(json.loads(stats)["wpb"])))
        return len(self.updates)

    @property
    def output(self) -> str:
        return "".join(process.output for process in self._processes)

    def measure_peak_megabytes(self) -> float:
        """Return the sum of the peak resident memory of its processes, supervisors included."""
        family = [psutil.Process(self._log.popen.pid), *self._log.children()]
        statuses = (Path(f"/proc/{member.pid}/status").read_text() for member in family)
        return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) / 1024

    def _signal(self, send) -> None:
        for process in self._processes:
            # mtdist's supervisors go on, or they would take each other for lost.
            is_supervisor = "mtdist" in process.popen.args
            parents = [] if is_supervisor else [psutil.Process(process.popen.pid)]
            for member in (*parents, *process.children()):
                with suppress(psutil.NoSuchProcess):
                    send(member)


def take_turn(trainers: list[Trainer], updates: int) -> float:
    """Run the trainers side by side for some updates, and return their target tokens a second."""
    starts = [len(trainer.updates) for trainer in trainers]
    for trainer in trainers:
        trainer.thaw()
    wait_until(
        lambda: (
            min(t.count_updates() - n for t, n in zip(trainers, starts, strict=True)) >= updates
        ),
        lambda: "".join(trainer.output for trainer in trainers),
        TURN_SECONDS,
    )
    rate = 0.0
    for trainer, start in zip(trainers, starts, strict=True):
        trainer.freeze()
        began = trainer.updates[start - 1][0] if start else 0
        tokens = sum(count for _, count in trainer.updates[start:])
        rate += tokens / (trainer.updates[-1][0] - began)
    return rate
