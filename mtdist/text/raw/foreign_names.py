"""This module finds the names and symbols that a model would have to copy byte by byte."""

import unicodedata

import regex

from mtdist.text.raw.sentences import SPAN_MARK
from mtdist.text.raw.spans import MarkedText
from mtdist.text.scripts import find_usual_script
from mtdist.text.tokenizer import Tokenizer

# A rare character of a script without case, such as Chinese, is part of a word to translate.
_CASED_WORD_OR_SYMBOL = regex.compile(r"\p{LC}[\p{LC}\p{M}]*+|[\p{S}\p{No}]\p{M}*+")
_MIN_KNOWN_SHARE = 0.9
_MAX_STRAY_SHARE = 0.2


class NameFinder:
    """A name finder serves one model and one of its source languages."""

    def __init__(self, tokenizer: Tokenizer, language: str) -> None:
        tokens = tokenizer.list_tokens("source")
        self._alphabet = frozenset("".join(tokens))
        letter = _make_foreign_letter(language)
        word = rf"(?:{letter}[\p{{M}}\u200c\u200dー・]*+)++"
        self._foreign_name = regex.compile(rf"{word}(?:[ \-]{word})*+", regex.V1)
        # A vocabulary full of a script that none of its languages uses shows a code such as "src".
        languages = {code for pair in tokenizer.language_pairs for code in pair}
        stray = regex.compile(_make_foreign_letter(*sorted(languages)), regex.V1)
        words = [token for token in tokens if not token.startswith("<") and len(token) > 1]
        strays = sum(1 for word in words if stray.search(word))
        self._knows_script = strays <= _MAX_STRAY_SHARE * len(words)

    def mark(self, marked: MarkedText) -> MarkedText:
        """Mark the names in another script, and the words with letters that have no piece."""
        if self._knows_script:
            marked = marked.add_spans(self._find_foreign_names(marked.text))
        words = _CASED_WORD_OR_SYMBOL.finditer(marked.text)
        return marked.add_spans(word for word in words if not self._can_read(word[0]))

    def _find_foreign_names(self, text: str) -> list[regex.Match[str]]:
        names = list(self._foreign_name.finditer(text))
        letters = [c for name in names for c in name[0] if c.isalpha()]
        # Some languages have a second script. Then it fills the line, and the model has its pieces.
        fills_line = len(letters) > sum(map(str.isalpha, text)) / 2
        is_known = sum(c in self._alphabet for c in letters) >= _MIN_KNOWN_SHARE * len(letters)
        return [] if fills_line and is_known else names

    def _can_read(self, word: str) -> bool:
        if word.isascii() or word == SPAN_MARK:
            return True
        composed = unicodedata.normalize("NFC", word)
        spellings = (composed, composed.lower()) if composed.isupper() else (composed,)
        return any(self._alphabet >= {c for c in each if not c.isascii()} for each in spellings)


def _make_foreign_letter(*languages: str) -> str:
    """Return a pattern for a letter of none of these languages. All of them use some Latin."""
    own = "".join(map(find_usual_script, languages))
    return rf"[\p{{L}}--[\p{{Latin}}\p{{Common}}{own}]]"
