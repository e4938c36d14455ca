"""This benchmark compares fine-tuning with Seq2SeqTrainer, on one core and in bf16.

Run it as `python -m benchmarks.finetuning CHAT`, with nothing else running. CHAT holds train.jsonl
and dev.jsonl. It downloads t5-small, needs 16 GB of memory, and exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import contest
from benchmarks.finetuning import parts
from tests.support.processes import Processes

PARTS = {
    "speed": parts.compare_speed,
    "quality": parts.compare_quality,
    "memory": parts.measure_large_model,
    "link": parts.measure_slow_link,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chat", type=Path)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
    arguments = parser.parse_args()
    print(f"on {contest.describe_cpu()}", flush=True)
    misses = 0
    for name in arguments.part or PARTS:
        with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
            for finding, is_met in PARTS[name](arguments.chat.absolute(), processes):
                print(finding, {True: "met", False: "MISSED", None: ""}[is_met], flush=True)
                misses += is_met is False
    sys.exit(misses > 0)


if __name__ == "__main__":
    main()
