"""This module reads the inputs of a plot: a run's `metrics.jsonl`, or a table of bandwidths."""

import json
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from mtdist.errors import DataError
from mtdist.text.lines import read_lines

logger = logging.getLogger(__name__)

# A run writes metrics.mtdist.jsonl only if the user has a metrics.jsonl of their own.
METRICS_NAMES = ("metrics.mtdist.jsonl", "metrics.jsonl")
# size, count, type, reduction, perhaps a root, and the out-of-place time, algbw and busbw
_TABLE_ROW = re.compile(
    r"\s*([1-9]\d*)\s+\d+\s+(\w+)\s+(\w+)(?:\s+-?\d+(?=\s))?(?:\s+\d[\d.e+]*){2}\s+(\d+\.\d+)\s"
)


class Record(BaseModel):
    """A `Record` holds the fields of one line of `metrics.jsonl` that plots use."""

    event: str
    time: float
    num_updates: int
    split: str | None = None
    loss: float | None = None
    bleu: float | None = None
    chrf: float | None = None
    best_chrf: float | None = None
    """This field is set only if chrF chooses the best checkpoint."""
    wer: float | None = None
    wps: float | None = None
    backend: str | None = None
    is_fallback: bool = False
    run_id: str | None = None
    attempt: int = Field(0, alias="generation")


@dataclass(frozen=True)
class Mark:
    """A `Mark` is a vertical line where a run restarted, or fell back to another backend."""

    kind: Literal["restart", "fallback"]
    start: Record


@dataclass
class Run:
    """A `Run` holds the records of one training run, without the work that restarts undid."""

    start_time: float
    records: list[Record] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)

    def select(self, event: str, split: str | None = None) -> list[Record]:
        """Return the records of `event`, for validation those of one `split`."""
        return [r for r in self.records if r.event == event and r.split == split]

    @property
    def splits(self) -> list[str | None]:
        """The names of the validation sets, and of their language pairs."""
        return list(dict.fromkeys(r.split for r in self.records if r.event == "valid"))


@dataclass(frozen=True)
class Sweep:
    """A `Sweep` holds the bandwidths that a benchmark measured over a range of sizes."""

    curves: dict[str, list[tuple[int, float]]]
    """The (bytes, bus bandwidth in GB/s) points, for each data type and reduction."""


class _Timing(BaseModel):
    busbw: float


class _BenchRow(BaseModel):
    size: PositiveInt
    type: str
    redop: str | None
    out_of_place: _Timing


class _BenchReport(BaseModel):
    results: list[_BenchRow]


def find_input_file(path: Path) -> Path:
    """Return the file to read for an input, which may be a run's folder."""
    files = [path / name for name in METRICS_NAMES]
    return next(filter(Path.exists, files), files[-1]) if path.is_dir() else path


def read_input(path: Path) -> Run | Sweep:
    """Read a run's metrics or a benchmark's output. The content decides which of them it is."""
    path = find_input_file(path)
    lines = [line.lstrip("\ufeff") for line in read_lines(path) if line.strip()]
    if found := _parse_run(lines, path) or _parse_sweep(lines):
        return found
    raise DataError(f"{path} holds neither a run's metrics nor the output of mtdist-bench.")


def _parse_run(lines: list[str], path: Path) -> Run | None:
    records, unreadable = [], 0
    for line in lines:
        try:
            records.append(Record.model_validate_json(line))
        except ValidationError:
            unreadable += 1
    if not records:
        return None
    if unreadable:
        logger.warning("%s: %d of %d lines are damaged and left out", path, unreadable, len(lines))
    run, backend, previous = Run(records[0].time), None, None
    for record in records:
        if record.event != "start":
            run.records.append(record)
            continue
        if previous and previous.run_id != record.run_id:  # another run has taken the folder over
            run, previous = Run(record.time), None
        # The updates after the checkpoint were lost, and the run repeats them.
        run.records = [r for r in run.records if r.num_updates <= record.num_updates]
        is_new_launch = not previous or record.attempt <= previous.attempt
        if record.is_fallback and (is_new_launch or record.backend != backend):
            run.marks.append(Mark("fallback", record))
        elif previous:
            run.marks.append(Mark("restart", record))
        backend, previous = record.backend or backend, record
    return run


def _parse_sweep(lines: list[str]) -> Sweep | None:
    try:
        text = "\n".join(lines)
        # The log may have gone into the same file.
        start = re.search(r"^\{", text, re.MULTILINE)
        document = json.JSONDecoder().raw_decode(text, start.start() if start else 0)[0]
        results = _BenchReport.model_validate(document).results
        rows = [(r.size, r.type, r.redop or "none", r.out_of_place.busbw) for r in results]
    except (ValueError, RecursionError):
        matches = filter(None, map(_TABLE_ROW.match, lines))
        rows = [(int(match[1]), match[2], match[3], float(match[4])) for match in matches]
    curves = defaultdict(list)
    for size, datatype, reduction, busbw in rows:
        curves[f"{datatype} {reduction}".removesuffix(" none")].append((size, busbw))
    return Sweep(curves) if curves else None
