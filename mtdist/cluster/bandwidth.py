"""Measures and checks all_reduce on the real group, with nccl-tests' formulas and columns."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from mtdist.cluster.group import Group

_FLOAT_BYTES = 4
_STARTUP_SIZES = (2**3, 2**10, 2**14, 2**17, 2**20, 2**22, 2**24)
_STARTUP_ITERATIONS = 3
_STARTUP_SECONDS = 4


@dataclass(frozen=True)
class Measurement:
    size_bytes: int
    seconds: float
    """For one all_reduce: the mean over the ranks."""
    wrong: int
    """Elements that came out wrong, on all ranks together."""
    world_size: int

    @property
    def algbw(self) -> float:
        """In GB/s."""
        return self.size_bytes / self.seconds / 1e9

    @property
    def busbw(self) -> float:
        """What each link carried, in GB/s: a figure that does not depend on the world size."""
        return self.algbw * 2 * (self.world_size - 1) / self.world_size


def startup_check(group: Group, device: torch.device) -> Iterator[Measurement]:
    """Measure growing sizes while they fit in a few seconds. All ranks get the same results."""
    previous = None
    for size in _STARTUP_SIZES:
        # Small sizes are bound by latency, so their time says nothing about the next one's.
        if previous and previous.size_bytes >= 2**17:
            expected = previous.seconds * size / previous.size_bytes * (_STARTUP_ITERATIONS + 1)
            if expected > _STARTUP_SECONDS:
                return
        yield (previous := measure_all_reduce(group, device, size, _STARTUP_ITERATIONS))


def measure_all_reduce(
    group: Group, device: torch.device, size_bytes: int, iterations: int
) -> Measurement:
    # Small whole numbers sum exactly in any order, and differ by position and by rank.
    pattern = (torch.arange(size_bytes // _FLOAT_BYTES, device=device) % 251 + 1).float()
    buffer = pattern * (group.rank + 1)
    group.start_all_reduce(buffer)()  # also the warm-up
    wrong = int((buffer != pattern * sum(range(1, group.world_size + 1))).sum())

    group.barrier()
    started = time.perf_counter()
    for _ in range(iterations):
        group.start_all_reduce(buffer)()
    buffer[0].item()  # waits for the device
    seconds = (time.perf_counter() - started) / iterations

    times, wrongs = zip(*group.all_gather_list([seconds, wrong]), strict=True)
    return Measurement(size_bytes, statistics.fmean(times), sum(wrongs), group.world_size)


def format_table(measurements: Sequence[Measurement]) -> list[str]:
    row = "{:>10} {:>10} {:>6} {:>6} {:>10} {:>7} {:>7} {:>7}".format
    lines = [
        "#" + row("size", "count", "type", "redop", "time", "algbw", "busbw", "#wrong"),
        "#" + row("(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "").rstrip(),
    ]
    for m in measurements:
        rates = (f"{m.seconds * 1e6:.1f}", f"{m.algbw:.4f}", f"{m.busbw:.4f}")
        count = m.size_bytes // _FLOAT_BYTES
        lines.append(" " + row(m.size_bytes, count, "float", "sum", *rates, m.wrong))
    return lines
