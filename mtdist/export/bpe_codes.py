"""The merges of subword-nmt or fastBPE."""

from dataclasses import dataclass
from pathlib import Path

from mtdist.errors import DataError
from mtdist.text.lines import read_lines

WORD_END = "</w>"
_HEADER = "#version: 0.2"


@dataclass(frozen=True)
class BpeCodes:
    merges: list[tuple[str, str]]
    is_version_1: bool
    """The end of a word is a symbol of its own, not part of the last character."""

    @classmethod
    def load(cls, path: Path) -> "BpeCodes":
        merges, is_version_1 = [], True
        for number, line in enumerate(read_lines(path), start=1):
            match line.strip(" ").split(" "):
                case ["#version:", version] if number == 1:
                    is_version_1 = version == "0.1"
                case [left, right]:
                    merges.append((left, right))
                case [left, right, count] if count.isdecimal():  # fastBPE's
                    merges.append((left, right))
                    is_version_1 = False
                case [""]:
                    pass
                case _:
                    raise DataError(
                        f"{path}, line {number}: expected two subwords to merge, but found "
                        f"{line[:60]!r}. Pass the codes, not the vocabulary."
                    )
        return cls(list(dict.fromkeys(merges)), is_version_1)  # a repeated merge counts once

    def as_text(self) -> str:
        """In subword-nmt's format, which gives fastBPE's segmentation too."""
        lines = [] if self.is_version_1 else [_HEADER]
        return "\n".join([*lines, *map(" ".join, self.merges), ""])

    def symbols(self) -> list[str]:
        """What the merges make, as a dictionary would list it."""
        made = (left + right for left, right in self.merges)
        stems = [symbol.removesuffix(WORD_END) for symbol in made]
        return [*stems, *(f"{stem}@@" for stem in stems)]
