"""This module defines what `train` returns, and carries it from a worker to that function."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from mtdist.files import atomic_file

Scores = dict[str, dict[str, float]]
"""The scores of one model, by the name of a set and then by metric: `scores["valid"]["bleu"]`."""

ALL_LINES = "all_"
"""The prefix of the metrics that also cover the lines which training has seen."""

# A file carries the result, since it differs between nodes and can outgrow a message.
RESULT_FILE_VARIABLE = "MTDIST_RESULT_FILE"


@dataclass(frozen=True)
class TrainResult:
    """A result names the best checkpoint of a finished run, and holds its scores."""

    checkpoint: Path | None = None
    """This node's best checkpoint, or its last if nothing was validated. None with `no_save`."""
    scores: Scores = field(default_factory=dict)
    """The scores on each validation and test set. Each of several language pairs in a set has an
    entry of its own, such as "valid/en-de"."""


@contextmanager
def reserve_result_file() -> Iterator[Path]:
    """Yield the path that the workers are to find in `RESULT_FILE_VARIABLE`."""
    with TemporaryDirectory(prefix="mtdist-", ignore_cleanup_errors=True) as folder:
        yield Path(folder) / "result.json"


def write_result(result: TrainResult) -> None:
    """Leave the result for the process that started this worker."""
    path = Path(os.environ[RESULT_FILE_VARIABLE])
    path.parent.mkdir(0o700, exist_ok=True)  # a system clears out what lies in /tmp for days
    with atomic_file(path) as partial:
        partial.write_text(json.dumps(asdict(result), default=str))


def read_result(path: Path) -> TrainResult:
    """Return the workers' result. It is empty on a node that came back only as the run ended."""
    if not path.exists():
        return TrainResult()
    fields = json.loads(path.read_text())
    return TrainResult(fields["checkpoint"] and Path(fields["checkpoint"]), fields["scores"])
