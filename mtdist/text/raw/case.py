"""This module folds unusual capitals into the case that a model knows, and writes ALL CAPS again.

In capitals a word falls apart into single letters, which a model has hardly ever translated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from mtdist.text.scripts import normalize_language
from mtdist.text.tokenizer import Tokenizer

_MIN_CAPITAL_SHARE = 0.8
_MAX_FOLDED_LENGTH = 0.8  # as a share of the tokens as written
_MIN_SAVED_TOKENS = 2
_LONG_WORD_LETTERS = 4  # A shorter word may be an acronym, or stay in lower case in a title.
_MIN_TITLE_WORDS = 3
# A word whose tokens have fewer letters than this on average is taken for a name or an acronym.
_TITLE_TOKEN_LETTERS, _SHOUTED_TOKEN_LETTERS = 1.5, 2.5
_UNKNOWN_TOKEN_COST = 10

_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*(?:['\u2019]\p{L}+)*")
_STARTS_SENTENCE = regex.compile(r"(?<=^\p{P}*|[.!?]\p{P}*\s+\p{P}*)")
_DOTLESS_I_LANGUAGES = ("az", "tr")
_TURKIC_LOWER, _TURKIC_UPPER = str.maketrans("Iİ", "\u0131i"), str.maketrans("i", "İ")


class FoldedText(NamedTuple):
    """This tuple holds the text for a model, and whether to write its translation in capitals."""

    text: str
    was_in_capitals: bool = False


class CaseFolder:
    """A case folder asks a model's vocabulary which spelling of a word is the usual one."""

    def __init__(self, tokenizer: Tokenizer, language: str) -> None:
        self._tokenizer = tokenizer
        self._lower = _TURKIC_LOWER if normalize_language(language) in _DOTLESS_I_LANGUAGES else {}

    def fold(self, text: str) -> FoldedText:
        """Fold ALL CAPS, Title Case and shouted words, where that saves many tokens."""
        if sum(map(str.isupper, text)) > _MIN_CAPITAL_SHARE * sum(map(str.isalpha, text)):
            folded = _WORD.sub(self._respell, text)
            return FoldedText(folded, True) if self._is_better(folded, text) else FoldedText(text)
        if _is_title(text):
            folded = _WORD.sub(lambda word: self._fold_known(word, _TITLE_TOKEN_LETTERS), text)
            if self._is_better(folded, text):
                return FoldedText(folded)
        return FoldedText(_WORD.sub(self._fold_shouted, text))

    def _fold_shouted(self, word: regex.Match[str]) -> str:
        if len(word[0]) < _LONG_WORD_LETTERS or not word[0].isupper():
            return word[0]
        folded = self._fold_known(word, _SHOUTED_TOKEN_LETTERS)
        return folded if self._is_better(folded, word[0]) else word[0]

    def _fold_known(self, word: regex.Match[str], token_letters: float) -> str:
        folded = self._respell(word)
        is_known = self._count_tokens(folded) <= max(1, len(folded) / token_letters)
        return folded if is_known else word[0]

    def _respell(self, word: regex.Match[str]) -> str:
        lower = word[0].translate(self._lower).lower()
        title = word[0][0] + word[0][1:].translate(self._lower).lower()
        spellings = {lower, title, lower.replace("ss", "ß"), title.replace("ss", "ß"), word[0]}
        best = min(sorted(spellings), key=self._rank)
        # A model of lower-cased text has no capital to start a sentence with.
        has_capital = self._count_tokens(word[0][0]) < _UNKNOWN_TOKEN_COST
        starts_sentence = _STARTS_SENTENCE.match(word.string, word.start())
        return word[0][0] + best[1:] if starts_sentence and has_capital else best

    def _is_better(self, folded: str, text: str) -> bool:
        after, before = self._count_tokens(folded), self._count_tokens(text)
        return after <= min(_MAX_FOLDED_LENGTH * before, before - _MIN_SAVED_TOKENS)

    def _rank(self, spelling: str) -> tuple[int, int]:
        """Order spellings by their tokens, and then by their ids, which grow with their rarity."""
        (ids,) = self._tokenizer.encode([spelling])
        # The starts of sentences make a capital look more common than it is elsewhere.
        return self._count_tokens(spelling), sum(ids) * (1 if spelling.islower() else 2)

    def _count_tokens(self, text: str) -> int:
        (ids,), unk = self._tokenizer.encode([text]), self._tokenizer.special_ids.unk
        return len(ids) - 1 + _UNKNOWN_TOKEN_COST * ids.count(unk)


def write_capitals(text: str, language: str, kept: Sequence[str] = ()) -> str:
    """Return a text in capitals, by the rules of its language, but for the `kept` strings."""
    table = _TURKIC_UPPER if normalize_language(language) in _DOTLESS_I_LANGUAGES else {}
    parts = regex.split(r"(\L<kept>)", text, kept=["<unk>", *kept])
    parts[::2] = [part.translate(table).upper() for part in parts[::2]]
    return "".join(parts)


def _is_title(text: str) -> bool:
    long_words = [word for word in _WORD.findall(text) if len(word) >= _LONG_WORD_LETTERS]
    return len(long_words) >= _MIN_TITLE_WORDS and all(word[0].isupper() for word in long_words)
