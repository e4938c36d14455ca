"""This module runs the parts of a benchmark, and times trainers that take turns on one core."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import contest
from tests.support.processes import Processes

TIMED = (
    "--no-save --disable-validation --log-format json --log-interval 1 --max-update 9999".split()
)
RUN_SECONDS = 3 * 3600


class Speed(NamedTuple):
    """This tuple holds what a trainer did after its first update."""

    updates: int
    tokens: float
    seconds: float
    peak_megabytes: float

    def __str__(self):
        sizes = f"{self.updates} updates of {self.tokens / self.updates:.0f} tokens"
        rates = f"{self.rate:.1f} target tokens/s, {self.seconds / self.updates:.2f} s an update"
        return f"{rates}, {sizes}, {self.peak_megabytes:,.0f} MB"

    @property
    def rate(self):
        return self.tokens / self.seconds


def run_parts(description, parts):
    """Run the parts that the command line names. Each yields findings, and whether each is met."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--part", choices=parts, action="append", help="default: all")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, in place of a temporary")
    arguments = parser.parse_args()
    print(f"on {contest.describe_cpu()}", flush=True)
    misses = 0
    for name in arguments.part or parts:
        with tempfile.TemporaryDirectory() as temporary:
            folder = arguments.keep.absolute() / name if arguments.keep else Path(temporary)
            folder.mkdir(parents=True, exist_ok=True)
            with Processes(folder) as processes:
                for finding, is_met in parts[name](arguments.data.absolute(), processes):
                    print(finding, {True: "met", False: "MISSED", None: ""}[is_met], flush=True)
                    misses += is_met is False
    sys.exit(misses > 0)


def start_on_one_core(processes, command):
    return processes.start("taskset", "-c", *contest.pick_cores(1), *command)


def time_in_turns(processes, commands, updates_in_a_turn, rounds):
    """Return the speed of each of the named commands."""
    trainers, speeds = {}, {}
    for name, command in commands.items():
        trainers[name] = contest.Trainer(start_on_one_core(processes, command))
        contest.take_turn([trainers[name]], 1)  # to warm up
    for _ in range(rounds):
        for name, trainer in trainers.items():
            contest.take_turn([trainer], updates_in_a_turn[name])
    for name, trainer in trainers.items():
        (began, _), *timed = trainer.updates
        tokens, peak = sum(count for _, count in timed), trainer.measure_peak_megabytes()
        speeds[name] = Speed(len(timed), tokens, timed[-1][0] - began, peak)
    return speeds
