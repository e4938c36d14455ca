"""One text file's ids, and what the user should hear about them."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from mtdist.data.indexed import Block
from mtdist.data.numbering import LINE_END, Numbers, TextFile
from mtdist.text.dictionary import EOS, SPECIAL_SYMBOLS, UNK, Dictionary
from mtdist.text.subwords import marking_of

logger = logging.getLogger(__name__)

_REPLACED, _CONTROL = -1, -2  # kinds of <unk>, until they are counted
_USUAL_MAX_POSITIONS = 1024
_NOTABLE_UNKNOWN_SHARE = 0.01
_SUSPICIOUS_UNKNOWN_SHARE = 0.2


class Binarizer:
    def __init__(self, file: TextFile, dictionary: Dictionary, is_target: bool) -> None:
        self._file, self._dictionary, self._is_target = file, dictionary, is_target
        self.sentences = self._tokens = self._replaced = self._controls = 0
        self._empty = self._long = 0

    def number(self, symbols: list[str]) -> Numbers:
        ids = self._dictionary.encode(symbols)[:-1]
        return np.fromiter(map(_told_apart, symbols, ids), np.int32)

    def blocks(self, numbered: Iterable[Numbers]) -> Iterator[Block]:
        """The sentences of blocks that `number` has numbered."""
        for ids in numbered:
            lengths = np.diff(np.flatnonzero(ids == EOS), prepend=-1).astype(np.int32)
            self.sentences += len(lengths)
            self._tokens += len(ids)
            self._replaced += int(np.count_nonzero(ids < 0))
            self._controls += int(np.count_nonzero(ids == _CONTROL))
            self._empty += int(np.count_nonzero(lengths == 1))
            self._long += int(np.count_nonzero(lengths > _USUAL_MAX_POSITIONS))
            ids[ids < 0] = UNK
            yield Block(ids, lengths)

    def summary(self) -> str:
        """In fairseq's words, which scripts look for."""
        return (
            f"{self._file.path}: {self.sentences} sents, {self._tokens} tokens, "
            f"{100 * self._replaced / self._tokens:.3}% replaced (by <unk>)"
        )

    def log_warnings(self) -> None:
        path, share = self._file.path, self._replaced / self._tokens
        if share > _NOTABLE_UNKNOWN_SHARE and (cause := self._cause_of_unknowns(share)):
            logger.warning(f"{share:.0%} of {path} is unknown to the dictionary. {cause}")
        if self._controls:
            logger.warning(f"{path} spells <s>, </s> or <pad> {self._controls} times: now <unk>.")
        if self._empty or self._long:
            logger.warning(
                f"{path} has {self._empty} empty lines, and {self._long} of more than "
                f"{_USUAL_MAX_POSITIONS} tokens. They are kept; training leaves out the pairs "
                "that are empty or exceed its limits."
            )
        if self._file.subwords:
            self._warn_of_subwords()

    def _cause_of_unknowns(self, share: float) -> str | None:
        of_text = "sentencepiece" if self._file.subwords else self._marking_of_text()
        of_dictionary = marking_of(self._dictionary.symbols)
        if of_text != of_dictionary:
            text, dictionary = (
                f"{marking} subwords" if marking else "whole words"
                for marking in (of_text, of_dictionary)
            )
            remedy = (
                "Give the dictionary's sentencepiece model with --spm-model, and raw text."
                if of_dictionary == "sentencepiece"
                else "Split the text as the dictionary's text was split."
            )
            return f"The dictionary holds {dictionary}, but the text has {text}. {remedy}"
        if share > _SUSPICIOUS_UNKNOWN_SHARE:
            return (
                "The dictionary may be for another language, tokenizer or subword model, or be "
                "cut short by a threshold. Raw text needs --spm-model or --spm-vocab-size."
            )
        return None

    def _warn_of_subwords(self) -> None:
        path, subwords = self._file.path, self._file.subwords
        if marking := self._marking_of_text():
            logger.warning(f"{path} is in {marking} subwords already, and is split once more.")
        elif (
            subwords and self._is_target and (change := subwords.first_respelling(self._file.head))
        ):
            logger.warning(
                f"The sentencepiece model respells {path}, {change[0]!a} as {change[1]!a}, and a "
                "translation model will learn that spelling. One from --spm-vocab-size does not."
            )

    def _marking_of_text(self) -> str | None:
        return marking_of(" ".join(self._file.head).split())


def _told_apart(symbol: str, index: int) -> int:
    if symbol == LINE_END:
        return EOS
    if index != UNK or symbol == SPECIAL_SYMBOLS[UNK]:
        return index
    return _CONTROL if symbol in SPECIAL_SYMBOLS else _REPLACED
