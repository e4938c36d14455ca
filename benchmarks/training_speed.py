"""This benchmark compares training speed and peak memory with fairseq, on one core or one GPU.

Run it as `python -m benchmarks.training_speed RAW`, after scripts/fairseq_env.sh and with nothing
else running. It exits with 1 if mtdist misses a target.
"""

import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks import contest
from mtdist.allocator import keep_freed_memory
from mtdist.config.commands.train import TrainConfig
from mtdist.config.parsing.flags import parse_flags
from mtdist.config.sections.device import DeviceChoice
from mtdist.model.cpu.linear import matmul
from mtdist.model.device import DTYPES, list_fast_precisions, pick_device
from mtdist.model.native.transformer import Transformer
from mtdist.training.data import TrainingData
from tests.support.processes import Processes

SPEED_TARGETS = {("tiny", "fp32"): 1.7, ("tiny", "bf16"): 3.5, ("iwslt", "bf16"): 2.4}
MEMORY_TARGETS = {("iwslt", "bf16"): 0.6}
CPU_UPDATES_IN_A_TURN = 3
GPU_UPDATES_IN_A_TURN = 100


@dataclass
class Entry:
    name: str
    precision: str
    trainer: contest.Trainer
    rates: list[float] = field(default_factory=list)
    peaks: list[float] = field(default_factory=list)
    """These are the device's best FLOPS in this precision, measured after each turn."""


def main() -> None:
    parser = contest.make_parser(__doc__, rounds=5)
    parser.add_argument("--shape", choices=contest.SHAPES, action="append", help="default: all")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    parser.add_argument("--no-fairseq", action="store_true", help="no ratios, and no targets")
    arguments = parser.parse_args()
    device = pick_device(DeviceChoice(cpu=arguments.cpu))
    keep_freed_memory()
    torch.set_num_threads(1)

    meets_all = True
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as preparing:
        data = contest.preprocess(arguments.raw, preparing)
        for shape in arguments.shape or contest.SHAPES:
            flags = [str(data), *contest.SHAPES[shape].split(), *contest.RECIPE.split()]
            with Processes(Path(tempfile.mkdtemp(dir=folder))) as processes:
                entries = compete(shape, flags, device, arguments, processes)
                meets_all &= report(shape, entries, count_flops_per_token(flags), device)
    sys.exit(not meets_all)


def compete(shape, flags, device, arguments, processes) -> list[Entry]:
    on_cpu, best = device.type == "cpu", list_fast_precisions(device)[0]
    commands = {}
    if not arguments.no_fairseq:
        fairseq = contest.make_fairseq_command(arguments.fairseq_env, "train", on_gpu=not on_cpu)
        commands["fairseq", "fp32" if on_cpu else "fp16"] = fairseq + ["--fp16"] * (not on_cpu)
    for precision in ("fp32", best) if on_cpu and shape == "tiny" else (best,):
        commands["mtdist", precision] = [*contest.MTDIST_TRAIN, "--precision", precision]
    pinned = ("taskset", "-c", *contest.pick_cores(1)) if on_cpu else ()
    place = ["--cpu"] if on_cpu else ["--distributed-world-size", "1"]
    updates = CPU_UPDATES_IN_A_TURN if on_cpu else GPU_UPDATES_IN_A_TURN

    entries = []
    for (name, precision), command in commands.items():
        process = processes.start(*pinned, *command, *flags, *place, "--save-dir", name + precision)
        entries.append(Entry(name, precision, contest.Trainer(process)))
        contest.take_turn([entries[-1].trainer], updates)  # to warm up
    for _ in range(arguments.rounds):
        for entry in entries:
            entry.rates.append(contest.take_turn([entry.trainer], updates))
            entry.peaks.append(measure_peak_flops(device, DTYPES[entry.precision]))
    return entries


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOPS of the fastest of a few large matrix products."""
    size, times = 8192 if device.type == "cuda" else 1024, []
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, contest.pick_cores(1))
    for _ in range(10):
        started = time.perf_counter()
        matmul(matrix, matrix.T)[0, 0].item()
        times.append(time.perf_counter() - started)
    os.sched_setaffinity(0, allowed)
    return 2 * size**3 / min(times)


def count_flops_per_token(flags: list[str]) -> float:
    """Return the FLOPs of the linear layers for each target token, forward and backward."""
    config = parse_flags(TrainConfig, "train", flags)
    data = TrainingData(config)
    corpus, size = data.open_corpus(epoch=1), data.tokenizer.target_size
    source_tokens = corpus.source.lengths.sum() / corpus.target.lengths.sum()
    with torch.device("meta"):
        model = Transformer(config.model, size, size)
    return sum(
        6 * module.weight.numel() * (source_tokens if reads_source(name) else 1)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
    )


def reads_source(module: str) -> bool:
    return module.startswith("encoder.") or module.endswith("encoder_attn.kv_proj")


def report(shape: str, entries: list[Entry], operations: float, device: torch.device) -> bool:
    on_cpu, baseline = device.type == "cpu", entries[0]
    where = (
        f"one core of {contest.describe_cpu()}" if on_cpu else torch.cuda.get_device_name(device)
    )
    print(f"\n{shape} on {where}, torch {torch.__version__}; medians (min-max)")
    row = "{:14}{:>10}{:>20}{:>12}{:>18}{:>10}  {}".format
    print(row("", "tokens/s", "times fairseq", "peak GFLOPS", "share of peak", "host MB", ""))
    misses = 0
    for entry in entries:
        ratios = [mine / theirs for mine, theirs in zip(entry.rates, baseline.rates, strict=True)]
        shares = [r * operations / peak for r, peak in zip(entry.rates, entry.peaks, strict=True)]
        memory, verdicts = entry.trainer.measure_peak_megabytes(), {}
        is_compared = baseline.name == "fairseq" and entry is not baseline
        if is_compared and on_cpu and (target := SPEED_TARGETS.get((shape, entry.precision))):
            verdicts[f"speed {target}x"] = statistics.median(ratios) >= target
        if is_compared and on_cpu and (target := MEMORY_TARGETS.get((shape, entry.precision))):
            verdicts[f"memory {target}x"] = (
                memory <= target * baseline.trainer.measure_peak_megabytes()
            )
        misses += not all(verdicts.values())
        cells = (
            f"{entry.name} {entry.precision}",
            f"{statistics.median(entry.rates):,.0f}",
            contest.format_spread(ratios, ".2f") if is_compared else "",
            f"{statistics.median(entry.peaks) / 1e9:,.0f}",
            contest.format_spread(shares, ".0%"),
            f"{memory:,.0f}",
            ", ".join(f"{aim} {'met' if is_met else 'MISSED'}" for aim, is_met in verdicts.items()),
        )
        print(row(*cells), flush=True)
    if on_cpu and "bf16" not in list_fast_precisions(device):
        print("bf16 was not measured: this CPU has no bf16 instructions.")
    return not misses


if __name__ == "__main__":
    main()
