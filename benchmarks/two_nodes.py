"""What two nodes keep of their speeds alone, over links of several rates and with a slow node.

Run it as `python -m benchmarks.two_nodes RAW/train`, with nothing else running. Each node is a
network namespace with one core. Exits with 1 if mtdist misses a target.
"""

import argparse
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.training_speed import RECIPE, SHAPES, cpu_name
from tests.support.hosts import ADDRESSES, TwoHosts
from tests.support.processes import MTDIST, Processes
from tests.support.runs import records

WARM_UP_UPDATES = 3
TRIAL_SECONDS = 1800


@dataclass(frozen=True)
class Row:
    link: str | None
    flags: str
    updates: int
    target: float
    has_slow_node: bool = False


ROWS = {
    "open link": Row(None, "", 20, 0.9),
    "100 Mbit": Row("100mbit", "--grad-compress int8", 20, 0.75),
    "10 Mbit": Row("10mbit", "--grad-compress int8 --sync-every 50", 50, 0.85),
    "one node at half speed": Row(None, "--update-freq 6 --balance", 4, 0.85, has_slow_node=True),
}


def tokens_per_second(data: Path, row: Row, *, together: bool) -> float:
    """Of both nodes. Alone, they run side by side all the same, as they share caches and memory."""
    cores = sorted(os.sched_getaffinity(0))[-2:]
    flags = ["train", data, *SHAPES["tiny"].split(), *RECIPE.split(), "--precision", "fp32"]
    flags += row.flags.split() if together else []
    updates = row.updates if together else 20
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        hosts, nodes = TwoHosts(processes), []
        if row.link:
            hosts.shape(row.link)
        for rank, core in enumerate(cores):
            command = [*MTDIST, *flags, "--max-update", WARM_UP_UPDATES + updates]
            if together:
                command += ["--distributed-init-method", f"tcp://{ADDRESSES[0]}:29500"]
                command += ["--distributed-world-size", 2, "--distributed-rank", rank]
            pinned = (*hosts.on(rank), "taskset", "-c", core)
            nodes.append(processes.start(*pinned, *command, "--save-dir", f"node{rank}"))
        if row.has_slow_node:
            processes.start("taskset", "-c", cores[1], "sh", "-c", "while :; do :; done")
        for node in nodes:
            node.finish(seconds=TRIAL_SECONDS)
        logs = [records(Path(folder) / f"node{rank}", "train_inner") for rank in (0, 1)]
    end = min(log[-1]["time"] for log in logs)  # after it, the other has the machine to itself
    return rate(logs[0], end) if together else sum(rate(log, end) for log in logs)


def rate(log: list[dict], end: float) -> float:
    first, *timed = (record for record in log[WARM_UP_UPDATES - 1 :] if record["time"] <= end + 0.1)
    return sum(record["wpb"] for record in timed) / (timed[-1]["time"] - first["time"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prefix of Multi30k's raw training text")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    shares: dict[str, list[float]] = {name: [] for name in ROWS}
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        preprocess = "preprocess -s en -t de --spm-vocab-size 8000 --joined-dictionary --trainpref"
        processes.mtdist(*preprocess.split(), arguments.text.absolute()).finish()
        data = Path(folder) / "data-bin"
        for _ in range(arguments.rounds):
            for name, row in ROWS.items():
                alone, joined = (tokens_per_second(data, row, together=t) for t in (False, True))
                shares[name].append(joined / alone)
                print(f"{name}: {joined:,.0f} of {alone:,.0f} tokens a second", file=sys.stderr)

    print(f"\nTransformer-Tiny in fp32, one core of {cpu_name()} a node")
    medians = {name: statistics.median(found) for name, found in shares.items()}
    for name, row in ROWS.items():
        spread = f"{medians[name]:.0%} ({min(shares[name]):.0%}-{max(shares[name]):.0%})"
        verdict = "met" if medians[name] >= row.target else "MISSED"
        print(f"{name:24}{row.flags:40}{spread:16}{row.target:.0%} {verdict}")
    sys.exit(any(medians[name] < row.target for name, row in ROWS.items()))


if __name__ == "__main__":
    main()
