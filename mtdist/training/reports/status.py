"""This module defines the status that a worker sends to the process that the user started."""

from dataclasses import dataclass, field

METRIC_NAMES = {"bleu": "BLEU", "chrf": "chrF", "wer": "WER", "cer": "CER"}


@dataclass(frozen=True)
class RankTime:
    """This class says how one rank spent the latest updates, in fractions that add up to 1."""

    rank: int
    host: str
    compute: float
    link: float
    waiting: float
    """The fraction spent waiting for a slower rank."""


@dataclass
class Status:
    """This class describes a run at one moment. Its field names are the keys of `--status-file`."""

    activity: str
    device: str
    connection: str
    """The backend and the network interface, in words."""
    epoch: int
    num_updates: int
    share_done: float = 0.0
    seconds_left: float | None = None
    is_open_ended: bool = False
    """Whether the run has no limit, so that `share_done` and `seconds_left` refer to the epoch."""
    loss: float | None = None
    tokens_per_second: float | None = None
    best: dict[str, float] = field(default_factory=dict)
    """The best validation score so far, by metric."""
    ranks: list[RankTime] = field(default_factory=list)
    latest: dict[str, float] = field(default_factory=dict)
    """The latest score of each validation set and language pair, in the first metric of `best`."""


def format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60:02d} min"
