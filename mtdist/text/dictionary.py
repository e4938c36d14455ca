"""This module maps symbols to ids, and reads and writes fairseq's `dict.txt` format."""

import itertools
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path

from mtdist.errors import DataError
from mtdist.text.lines import read_lines
from mtdist.text.tokenizer import SpecialIds

SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
BOS, PAD, EOS, UNK = range(len(SPECIAL_SYMBOLS))
FAIRSEQ_SPECIAL_IDS = SpecialIds(BOS, PAD, EOS, UNK)

_OVERWRITE = " #fairseq:overwrite"
_FILLER = "madeupword"  # fairseq pads a dictionary with madeupword0000, madeupword0001 and so on
_ENTRY = re.compile(r"(.*) ([-+]?[0-9]{1,30})")
_TWO_ENTRIES = re.compile(r"\S+ [0-9]")


class Dictionary:
    """A dictionary lists four special symbols, and then entries of a symbol and its count.

    Two dictionaries are equal if they give the same ids, whatever their counts.
    """

    def __init__(self, entries: Iterable[tuple[str, int]]) -> None:
        self._entries = list(entries)
        self.symbols = [*SPECIAL_SYMBOLS, *(symbol for symbol, _ in self._entries)]
        # Text that spells "<pad>" or "</s>" is unknown, and never gets the special id.
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols) if index >= UNK}

    @classmethod
    def from_counts(
        cls,
        counts: Mapping[str, int],
        threshold: int = 0,
        max_size: int = -1,
        padding_factor: int = 8,
        required: Container[str] = (),
        min_fillers: int = 0,
    ) -> "Dictionary":
        """Order symbols by falling count, then by code point, and pad the size as fairseq does.

        The counted symbols that are `required` are kept, whatever the threshold and the size.
        """
        counted = [entry for entry in counts.items() if entry[0] not in SPECIAL_SYMBOLS]
        kept = [(s, n) for s, n in counted if s in required]
        entries = [(s, n) for s, n in counted if n >= threshold and s not in required]
        entries.sort(key=_rank_by_count)
        if max_size > 0:
            del entries[max(0, max_size - len(SPECIAL_SYMBOLS) - len(kept)) :]
        if kept:
            entries = sorted(entries + kept, key=_rank_by_count)
        size = len(SPECIAL_SYMBOLS) + len(entries) + min_fillers
        missing = min_fillers + -size % max(1, padding_factor)
        taken = {symbol for symbol, _ in entries if symbol.startswith(_FILLER)}
        fillers = (f"{_FILLER}{index:04d}" for index in itertools.count())
        unused = (filler for filler in fillers if filler not in taken)
        return cls(entries + [(next(unused), 0) for _ in range(missing)])

    @classmethod
    def load(cls, path: Path) -> "Dictionary":
        dictionary = cls.parse(read_lines(path), str(path))
        if len(dictionary) == len(SPECIAL_SYMBOLS):
            raise DataError(f"{path} is empty, so every word would be unknown.")
        return dictionary

    @classmethod
    def parse(cls, lines: Iterable[str], origin: str) -> "Dictionary":
        """Read the lines of a `dict.txt`. Errors name `origin` and the line."""
        entries: list[tuple[str, int]] = []
        seen = set(SPECIAL_SYMBOLS)
        for number, line in enumerate(map(str.rstrip, lines), start=1):
            if not line:
                continue
            # Ids are line numbers, so an entry that is lost or run into another shifts the rest.
            if number > len(entries) + 1:
                raise DataError(f"{origin}, line {len(entries) + 1}: empty, but entries follow it.")
            entry = _ENTRY.fullmatch(line.removesuffix(_OVERWRITE))
            if not entry or _TWO_ENTRIES.match(entry[1]):
                raise DataError(
                    f"{origin}, line {number}: expected 'symbol count', but found {line[:60]!r}."
                    + (" A sentencepiece .vocab is not a dictionary." if "\t" in line else "")
                )
            symbol, count = entry.groups()
            if symbol in seen and not line.endswith(_OVERWRITE):
                raise DataError(
                    f"{origin}, line {number}: {symbol!r} already has an id. Remove the line, or "
                    f"end it with '{_OVERWRITE.strip()}' to give the symbol a second one."
                )
            seen.add(symbol)
            entries.append((symbol, int(count)))
        return cls(entries)

    def as_text(self) -> str:
        """Return the content of the dictionary's `dict.txt`."""
        lines = []
        seen = set(SPECIAL_SYMBOLS)
        for symbol, count in self._entries:
            lines.append(f"{symbol} {count}{_OVERWRITE if symbol in seen else ''}\n")
            seen.add(symbol)
        return "".join(lines)

    def encode(self, symbols: Iterable[str]) -> list[int]:
        """Return the ids of a sentence's symbols, with the end-of-sentence id last."""
        lookup = self._ids.get
        return [*[lookup(symbol, UNK) for symbol in symbols], EOS]

    def decode(self, ids: Iterable[int], unknown: str = "<unk>") -> list[str]:
        """Return the symbols of `ids`, without those that begin or end a sentence."""
        return [unknown if i == UNK else self.symbols[i] for i in ids if i not in (BOS, EOS)]

    @property
    def text_symbols(self) -> list[str]:
        """The symbols that stand for text, without the special ones and the fillers."""
        return [s for s, _ in self._entries if not (s in SPECIAL_SYMBOLS or s.startswith(_FILLER))]

    @property
    def unused_fillers(self) -> list[str]:
        """The fillers whose ids a model has never read. One with a count stood in the text."""
        return [s for s, count in self._entries if s.startswith(_FILLER) and not count]

    def with_symbols(self, symbols: Sequence[str]) -> "Dictionary | None":
        """Return a copy in which missing `symbols` replace fillers, or None if too few are left."""
        missing, unused = [s for s in symbols if s not in self._ids], self.unused_fillers
        if len(missing) > len(unused):
            return None
        names = dict(zip(unused, missing, strict=False))
        return self.map_symbols(lambda symbol: names.get(symbol, symbol)) if names else self

    def map_symbols(self, rename: Callable[[str], str]) -> "Dictionary":
        """Return a copy in which `rename` has respelled each entry, and no id has changed."""
        return Dictionary((rename(symbol), count) for symbol, count in self._entries)

    def only_replaces_fillers_of(self, older: "Dictionary") -> bool:
        """Return whether this equals `older`, except for new symbols in place of unused fillers."""
        if len(self) != len(older):
            return False
        unused = set(older.unused_fillers)
        pairs = zip(older.symbols, self.symbols, strict=True)
        changes = {old: new for old, new in pairs if old != new}
        added = set(changes.values()) - unused  # other fillers may move to make room
        return not changes or (
            changes.keys() <= unused and bool(added) and added.isdisjoint(older.symbols)
        )

    def find_difference(self, other: "Dictionary") -> str | None:
        """Describe the first id that has another symbol in `other`, or return None."""
        for index, (ours, theirs) in enumerate(itertools.zip_longest(self.symbols, other.symbols)):
            if ours != theirs:
                ours, theirs = ("missing" if s is None else repr(s) for s in (ours, theirs))
                return f"id {index} is {ours} in the first and {theirs} in the second"
        return None

    def find_conflict(self, other: "Dictionary") -> str | None:
        """Describe the first id that `other` would misread, or return None.

        `other` may have more symbols, at its end or in place of this dictionary's last fillers.
        """
        end = len(self._entries)
        while end and self._entries[end - 1][0].startswith(_FILLER):
            end -= 1
        return Dictionary(self._entries[:end]).find_difference(Dictionary(other._entries[:end]))

    def __len__(self) -> int:
        return len(self.symbols)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dictionary) and self.symbols == other.symbols


def _rank_by_count(entry: tuple[str, int]) -> tuple[int, str]:
    symbol, count = entry
    return -count, symbol
