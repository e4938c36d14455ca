"""This module defines the cache entry that holds all of a run's data but the training ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from mtdist.text.tokenizer import LanguagePair, Tokenizer

_MANIFEST_FILE, _TOKENIZER_PREFIX = "manifest.json", "tokenizer."
_ENOUGH_UNSEEN_LINES = 50


@dataclass(frozen=True)
class TrainingPart:
    """A training part is one direction of one corpus."""

    name: str
    languages: LanguagePair
    weight: float


@dataclass(frozen=True)
class JudgingPart:
    """A judging part holds one direction of a validation or test set."""

    languages: LanguagePair
    sources: list[str]
    references: list[str]
    seen: list[int]
    """The indices of the sources that also stand in the training text."""


@dataclass(frozen=True)
class JudgingSet:
    """A judging set is a validation set or a test set."""

    name: str
    parts: list[JudgingPart]

    @property
    def size(self) -> int:
        return sum(len(part.sources) for part in self.parts)

    @property
    def seen_count(self) -> int:
        return sum(len(part.seen) for part in self.parts)

    @property
    def can_judge(self) -> bool:
        """Whether enough of the lines are new to the model for them to choose a checkpoint."""
        return self.size - self.seen_count >= min(_ENOUGH_UNSEEN_LINES, self.size / 2)


@dataclass(frozen=True)
class Manifest:
    """A manifest describes a run's corpora. It holds no path or secret, since nodes share it."""

    language_pairs: list[LanguagePair]
    training: list[TrainingPart]
    valid: list[JudgingSet]
    test: list[JudgingSet]

    def to_json(self) -> bytes:
        return TypeAdapter(Manifest).dump_json(self)

    def write(self, folder: Path, tokenizer: Tokenizer) -> None:
        (folder / _MANIFEST_FILE).write_bytes(self.to_json())
        for name, content in tokenizer.to_files().items():
            (folder / f"{_TOKENIZER_PREFIX}{name}").write_bytes(content)

    @staticmethod
    def read(folder: Path) -> "Manifest":
        return TypeAdapter(Manifest).validate_json((folder / _MANIFEST_FILE).read_bytes())


def read_tokenizer(folder: Path, language_pairs: Sequence[LanguagePair]) -> Tokenizer:
    """Read the tokenizer that was written with a manifest."""
    paths = folder.glob(f"{_TOKENIZER_PREFIX}*")
    files = {path.name.removeprefix(_TOKENIZER_PREFIX): path.read_bytes() for path in paths}
    return Tokenizer.from_files(language_pairs, files, folder)


def list_files(folder: Path) -> list[Path]:
    """Return the files that `Manifest.write` wrote."""
    return [folder / _MANIFEST_FILE, *sorted(folder.glob(f"{_TOKENIZER_PREFIX}*"))]
