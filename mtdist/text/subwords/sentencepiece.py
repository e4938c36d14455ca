"""This module splits text with a sentencepiece model, in the same way for every command."""

from collections.abc import Callable, Iterable, Sequence, Set
from functools import cached_property
from itertools import groupby
from pathlib import Path

import sentencepiece

from mtdist.errors import DataError
from mtdist.text.accents import (
    build_respeller,
    compose_accents,
    list_compositions,
    list_respellings,
)
from mtdist.text.lines import clean_sentence
from mtdist.text.subwords.marks import SENTENCEPIECE, WORD_START, looks_like_tag

BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
"""A model with byte fallback uses these pieces to spell the characters that have no piece."""


class SentencePieceModel:
    """This class wraps a trained sentencepiece model."""

    mark = SENTENCEPIECE
    """The value of --remove-bpe that joins this model's pieces."""

    def __init__(self, serialized: bytes, origin: str = "the sentencepiece model") -> None:
        self._serialized = serialized
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(serialized)
        except RuntimeError:
            raise DataError(
                f"{origin} is not a sentencepiece model. Pass the .model file, not the .vocab."
            ) from None

    @classmethod
    def load(cls, path: Path) -> "SentencePieceModel":
        try:
            return cls(path.read_bytes(), str(path))
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None

    def to_bytes(self) -> bytes:
        """Return the content of the model's file."""
        return self._serialized

    def build_segmenter(self, symbols: Iterable[str]) -> "SentencePieceSegmenter":
        """Return a segmenter for a dictionary with these `symbols`."""
        return SentencePieceSegmenter(self, symbols)

    def split(self, sentences: Sequence[str]) -> list[list[str]]:
        """Return each sentence's pieces. A character that has no piece comes back as itself."""
        if len(sentences) == 1:  # a list starts a thread, which takes longer than a sentence
            return [self._processor.encode(sentences[0], out_type=str)]
        return list(self._processor.encode(list(sentences), out_type=str, num_threads=1))

    def normalize(self, text: str) -> str:
        """Return `text` after the normalisation rules that the model stores."""
        return str(self._processor.normalize(text))

    def find_respelled_word(self, sentences: Sequence[str]) -> tuple[str, str] | None:
        """Return a word that the model changes in more than its accents, and its new spelling."""
        words = list(dict.fromkeys(compose_accents(" ".join(sentences)).split()))
        spellings = zip(words, map(self.join, self.split(words)), strict=True)
        return next(((word, after) for word, after in spellings if word != after), None)

    def join(self, pieces: Sequence[str]) -> str:
        """Return the text that `pieces` spell, on one line."""
        # sentencepiece would turn "<unk>" into " ?? ", but passes through what it does not know.
        placeholder = "\0unk\0"
        text = self._processor.decode_pieces([placeholder if p == "<unk>" else p for p in pieces])
        # Byte pieces can spell a line end, and another model's pieces come back with their marks.
        return clean_sentence(str(text).replace(placeholder, "<unk>").replace(WORD_START, " "))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SentencePieceModel) and self._serialized == other._serialized

    @property
    def symbols(self) -> list[str]:
        """All the pieces into which the model can split text."""
        model = self._processor
        return [
            model.id_to_piece(index)
            for index in range(model.get_piece_size())
            if not (model.is_control(index) or model.is_unknown(index))
        ]


class SentencePieceSegmenter:
    """This class splits raw text for one dictionary, and leaves segmented text as it is.

    `symbols` are the dictionary's. They show which tags stay whole and which spellings have ids.
    """

    scheme = SENTENCEPIECE

    def __init__(self, model: SentencePieceModel, symbols: Iterable[str]) -> None:
        self.model = model
        self._pieces = frozenset(model.symbols)
        self._symbols = frozenset(symbols)
        self.tags = _pick_tags(self._symbols - self._pieces)
        """The dictionary's symbols that the model cannot make, and that must stay whole."""

    def split(self, sentences: Sequence[str]) -> list[list[str]]:
        """Return each sentence's pieces. A character that has no piece comes back as itself."""
        respelled = [s if s.isascii() else self._respell(s) for s in sentences]
        split = self.model.split(respelled)
        for index, sentence in enumerate(sentences):
            if self.is_segmented(sentence):
                split[index] = self._split_at_spaces(sentence)
            elif self.tags and not self.tags.isdisjoint(sentence.split(" ")):
                split[index] = self._split_around_tags(respelled[index])
        return split

    def join(self, symbols: Iterable[str]) -> str:
        """Return the text that `symbols` spell, with a space before each tag."""
        spaced = ([WORD_START, s] if s in self.tags else [s] for s in symbols)
        return self.model.join([piece for pieces in spaced for piece in pieces])

    def is_segmented(self, sentence: str) -> bool:
        """Return whether the sentence is in pieces, and not raw text with a stray word mark."""
        if WORD_START not in sentence:
            return False
        words = [w for w in sentence.split() if not (w in self.tags or looks_like_tag(w))]
        marked = [word for word in words if word.startswith(WORD_START)]
        # The first word may be a tag that looks like any other word.
        if len(marked) <= sum(map(self._is_whole_word, words[1:])):
            return False
        if any(word != WORD_START and word in self._pieces for word in marked):
            return True
        return words[0] == WORD_START or (words[0] in marked and len(marked) > 1)

    @cached_property
    def respellings(self) -> dict[str, str]:
        """A map from accents and spaces that would be unknown to spellings that are known."""
        alphabet, normalize = self._alphabet, self.model.normalize
        has_bytes = self._symbols.issuperset(BYTE_PIECES)  # they can spell any kind of space
        return {
            spelling: known
            for spelling, known in list_respellings(alphabet).items()
            if not alphabet >= set(normalize(spelling))
            and alphabet >= set(normalize(known))
            and (spelling in list_compositions() or not has_bytes)
        }

    @cached_property
    def _alphabet(self) -> frozenset[str]:
        return frozenset({WORD_START, *"".join(self._symbols)})

    @cached_property
    def _respell(self) -> Callable[[str], str]:
        return build_respeller(self.respellings) if self.respellings else str

    def _is_whole_word(self, word: str) -> bool:
        """Return whether the model would split `word`. Unknown characters stay together."""
        is_piece = word.startswith(WORD_START) or word in self._pieces or word in self._symbols
        return not is_piece and not self._alphabet.isdisjoint(word)

    def _split_at_spaces(self, sentence: str) -> list[str]:
        """Split at every kind of space, as fairseq does, except inside a known piece."""
        words = ([w] if w in self._symbols else w.split() for w in sentence.split(" "))
        return [piece for pieces in words for piece in pieces]

    def _split_around_tags(self, sentence: str) -> list[str]:
        pieces: list[str] = []
        for are_tags, group in groupby(sentence.split(" "), self.tags.__contains__):
            words = list(group)
            pieces += words if are_tags else self.model.split([" ".join(words)])[0]
        return pieces


def _pick_tags(extra_symbols: Set[str]) -> frozenset[str]:
    """Return the tags among a dictionary's symbols for which its model has no piece."""
    if any(symbol.startswith(WORD_START) for symbol in extra_symbols):  # two models' symbols
        return frozenset(filter(looks_like_tag, extra_symbols))
    # A dictionary that fairseq counted also lists the rare characters that have no piece.
    return frozenset(s for s in extra_symbols if looks_like_tag(s) or (len(s) > 1 and s.isascii()))
