"""Trains with mtdist and with real fairseq in turn, and compares speed and peak memory.

Both get the same data-bin, flags and core. Run scripts/fairseq_env.sh first, and nothing else
meanwhile. Exits with 1 if mtdist misses a target.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from mtdist.model.device import fast_precisions

ROOT = Path(__file__).parents[1]
MTDIST = [sys.executable, "-m", "mtdist"]
SHAPES = {
    "tiny": "--arch transformer --encoder-layers 4 --decoder-layers 4 --encoder-embed-dim 128 "
    "--encoder-ffn-embed-dim 256 --encoder-attention-heads 4 --decoder-attention-heads 4",
    "iwslt": "--arch transformer_iwslt_de_en",
}
RECIPE = (
    "--cpu --share-all-embeddings --dropout 0.3 --optimizer adam --adam-betas (0.9,0.98) "
    "--lr 0.005 --lr-scheduler inverse_sqrt --warmup-updates 2000 --label-smoothing 0.1 "
    "--criterion label_smoothed_cross_entropy --max-tokens 4096 --no-save --disable-validation "
    "--log-format json --log-interval 1"
)
TARGETS = {("tiny", "mtdist bf16"): 2.0, ("tiny", "mtdist fp32"): 1.4}
BASELINE = "fairseq fp32"
WARM_UP_UPDATES = 5
TRIAL_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True)
class Trial:
    tokens_per_second: float
    peak_megabytes: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="prefix of Multi30k's raw training text, such as raw/train")
    parser.add_argument("--shape", choices=SHAPES, default="tiny")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=30, help="timed updates in each trial")
    parser.add_argument("--fairseq-env", type=Path, default=ROOT / ".venv-fairseq")
    arguments = parser.parse_args()

    fairseq = arguments.fairseq_env.absolute() / "bin" / "fairseq-train"
    if not fairseq.exists():
        parser.error(f"there is no {fairseq}: run scripts/fairseq_env.sh")
    # fairseq loads a validation split even when it will not validate.
    trainers = {BASELINE: [str(fairseq), "--num-workers", "0", "--valid-subset", "train"]}
    for precision in reversed(fast_precisions(torch.device("cpu"))):
        trainers[f"mtdist {precision}"] = [*MTDIST, "train", "--precision", precision]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    trials: dict[str, list[Trial]] = {name: [] for name in trainers}
    with tempfile.TemporaryDirectory() as folder:
        preprocess = "preprocess -s en -t de --spm-vocab-size 8000 --joined-dictionary".split()
        text = str(Path(arguments.text).absolute())
        subprocess.run([*MTDIST, *preprocess, "--trainpref", text], cwd=folder, check=True)
        flags = ["data-bin", *SHAPES[arguments.shape].split(), *RECIPE.split()]
        flags += ["--max-update", str(WARM_UP_UPDATES + arguments.updates)]
        for seed in range(1, arguments.rounds + 1):
            for name, command in trainers.items():
                trials[name].append(run_trial([*command, *flags, "--seed", str(seed)], folder))
                print(f"round {seed}: {name}: {trials[name][-1]}", file=sys.stderr)
    sys.exit(0 if report(arguments.shape, trials) else 1)


def run_trial(command: list[str], folder: str) -> Trial:
    """Timed from outside, by when each update's log line appears, so both are judged alike."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    times, tokens, peaks, log = [], [], {}, []
    with subprocess.Popen(
        ["timeout", str(TRIAL_TIMEOUT_SECONDS), *command],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout:
            log.append(line)
            if update := re.search(r"\| train_inner \| (.*)", line):
                times.append(time.perf_counter())
                tokens.append(float(json.loads(update[1])["wpb"]))
                peaks |= peak_kilobytes(process.pid)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{''.join(log[-20:])}")
    seconds = times[-1] - times[WARM_UP_UPDATES - 1]
    return Trial(sum(tokens[WARM_UP_UPDATES:]) / seconds, sum(peaks.values()) / 1024)


def peak_kilobytes(pid: int) -> dict[int, int]:
    """The resident high-water mark of each descendant: mtdist's supervisor counts too."""
    peaks = {}
    with suppress(psutil.NoSuchProcess, OSError):
        for process in psutil.Process(pid).children(recursive=True):
            status = Path(f"/proc/{process.pid}/status").read_text()
            if peak := re.search(r"VmHWM:\s+(\d+)", status):
                peaks[process.pid] = int(peak[1])
    return peaks


def cpu_name() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else "this CPU"


def report(shape: str, trials: dict[str, list[Trial]]) -> bool:
    print(f"\n{shape} on one core of {cpu_name()}, torch {torch.__version__}")
    row = "{:14}{:>17}{:>22}{:>10}  {}".format
    print(row("", "target tokens/s", "speed-up (min-max)", "peak MB", "target"))
    meets_all = True
    for name, own in trials.items():
        pairs = zip(own, trials[BASELINE], strict=True)
        ratios = [mine.tokens_per_second / theirs.tokens_per_second for mine, theirs in pairs]
        ratio, verdict = statistics.median(ratios), ""
        if target := TARGETS.get((shape, name)):
            verdict = f"{target}x {'met' if ratio >= target else 'MISSED'}"
            meets_all &= ratio >= target
        speed = statistics.median(trial.tokens_per_second for trial in own)
        peak = max(trial.peak_megabytes for trial in own)
        spread = f"{ratio:.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        print(row(name, f"{speed:,.0f}", spread, f"{peak:,.0f}", verdict))
    if "mtdist bf16" not in trials:
        print("bf16 was not measured: this CPU has no bf16 instructions.")
    return meets_all


if __name__ == "__main__":
    main()
