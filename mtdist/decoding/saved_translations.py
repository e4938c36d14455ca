"""This module names and writes the files of `mtdist evaluate --save-translations`."""

import logging
import tempfile
from collections.abc import Iterable, Sequence
from itertools import count, product
from pathlib import Path

from mtdist.data.readers.corpus import TextCorpus
from mtdist.decoding.commands.output_files import require_replaceable
from mtdist.decoding.systems import GivenSystem, ModelSystem
from mtdist.errors import DataError
from mtdist.files import atomic_file
from mtdist.metrics.evaluation_sets import EvaluationSet

logger = logging.getLogger(__name__)


def choose_files(
    systems: Sequence[GivenSystem | ModelSystem],
    test_sets: Sequence[EvaluationSet],
    training: Sequence[TextCorpus],
    folder: Path | None,
) -> dict[tuple[ModelSystem, EvaluationSet], Path]:
    """Return a file for each model and test set, which is writable and replaces no input.

    A name begins with the system's position, since most models are called checkpoint_best.
    """
    if folder is None:
        return {}
    corpora = [*training, *(test_set.corpus for test_set in test_sets)]
    inputs = [*(s.path for s in systems), *(file for corpus in corpora for file in corpus.files)]
    files: dict[tuple[ModelSystem, EvaluationSet], Path] = {}
    for (position, system), test_set in product(enumerate(systems, 1), test_sets):
        if isinstance(system, ModelSystem) and system.translates(test_set.corpus.languages):
            start = f"{position}-{system.path.stem}.{test_set.corpus.name}"
            end = f".{test_set.corpus.languages}.txt"
            paths = (folder / f"{start}{n if n > 1 else ''}{end}" for n in count(1))
            files[system, test_set] = path = next(p for p in paths if p not in files.values())
            require_replaceable(path, "--save-translations", inputs)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise DataError(f"Cannot write to {folder}: {error.strerror}.") from None
    return files


def save_translations(lines: Iterable[str], path: Path) -> None:
    with atomic_file(path) as file:
        file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    logger.info("wrote %s", path)
