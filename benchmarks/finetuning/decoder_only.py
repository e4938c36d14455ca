"""This benchmark trains SmolLM2-135M with LoRA, on one core and in fp32, beside `Trainer`.

Run it as `python -m benchmarks.finetuning.decoder_only CHAT`, with nothing else running. CHAT holds
train.jsonl and dev.jsonl. It downloads the model, and exits with 1 if a target is missed.
"""

import json
import sys
from pathlib import Path

from benchmarks import contest
from benchmarks.finetuning.runner import (
    RUN_SECONDS,
    TIMED,
    run_parts,
    start_on_one_core,
    time_in_turns,
)
from tests.support.processes import MTDIST

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = "-s en -t de --cpu --precision fp32".split()
TRAINING = [*COMMON, "--finetune-from-model", MODEL, "--lora-rank", 16]
PAIRS, ROUNDS, UPDATES_IN_A_TURN = 16, 4, 3
QUALITY_UPDATES = 200


def write_sample(source, path, count):
    """Write `count` lines that are spread evenly over a file."""
    lines = source.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:: len(lines) // count][:count]))
    return path


def compare_speed(chat, processes):
    """Time one epoch of the same pairs, in batches of equally many that are sorted by length."""
    count = PAIRS * ROUNDS * UPDATES_IN_A_TURN
    corpus = write_sample(chat / "train.jsonl", processes.folder / "sample.jsonl", count)
    baseline = Path(__file__).with_name("causal_trainer.py")
    batch = ("--batch-size", PAIRS, "--micro-batches-per-update", 1, "--no-cleaning")
    commands = {
        "Trainer": [sys.executable, baseline, MODEL, corpus, PAIRS],
        "mtdist": [*contest.MTDIST_TRAIN, corpus, *TRAINING, *batch, *TIMED],
    }
    speeds = time_in_turns(processes, commands, dict.fromkeys(commands, UPDATES_IN_A_TURN), ROUNDS)
    yield from ((f"{name}: {speed}", None) for name, speed in speeds.items())
    ratio = speeds["mtdist"].rate / speeds["Trainer"].rate
    yield f"{ratio:.2f} times the speed of Trainer, target 1.5:", ratio >= 1.5


def measure_gain(chat, processes):
    limit = ("--max-update", QUALITY_UPDATES, "--disable-validation", "--log-interval", 10)
    training = [*contest.MTDIST_TRAIN, chat / "train.jsonl", *TRAINING, *limit]
    start_on_one_core(processes, training).finish(seconds=RUN_SECONDS)

    dev = write_sample(chat / "dev.jsonl", processes.folder / "dev.jsonl", 600)
    files = ("--test-file", dev, "--train-file", chat / "train.jsonl")
    search = "--beam 1 --max-len-a 1 --max-len-b 20 --json".split()
    evaluate = [*MTDIST, "evaluate", MODEL, "checkpoints/checkpoint_last.pt", *COMMON]
    evaluating = start_on_one_core(processes, [*evaluate, *files, *search])
    (result,) = json.loads(evaluating.finish(seconds=RUN_SECONDS).stdout)["test_sets"]
    before, after = (system["bleu"]["score"] for system in result["unseen"])
    lines = result["lines"] - result["seen_lines"]
    finding = f"greedy BLEU on {lines} unseen dev lines: {before:.2f} before and {after:.2f} after"
    yield f"{finding} {QUALITY_UPDATES} updates, target a gain of 15:", after - before >= 15


if __name__ == "__main__":
    run_parts(__doc__, {"speed": compare_speed, "quality": measure_gain})
