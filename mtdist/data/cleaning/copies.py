"""This module tells text that nobody translated from text that is rightly the same on both sides.

Names, numbers, prices and URLs are rightly the same. So only ordinary words count: those in lower
case or in a script without case, unless the corpus uses them in both of its languages.
"""

from collections import Counter
from collections.abc import Sequence

import regex

from mtdist.data.readers.corpus import Row

MIN_UNTRANSLATED_WORDS = 3
"""A copy with this many ordinary words is untranslated, even if the corpus knows none of them."""

_MIN_OCCURRENCES = 3
_MIN_SHARE_ON_EACH_SIDE = 0.1
_MAX_WORDS_IN_ACRONYMS = 3
# This matches URLs, addresses, file names, tags, variables and codes.
_LITERAL = regex.compile(r"(?<![!-~])[!-~]*?(?:[\d@#_/\\=<>{}%]|\w\.\w)[!-~]*")
# Scripts without case may have no spaces either, so four of their letters count as a word.
_WORD = regex.compile(r"\p{LC}[\p{LC}\p{M}'\u2019-]+|[\p{Lo}\p{Lm}][\p{Lo}\p{Lm}\p{M}]{1,3}")


class CopyJudge:
    """A copy judge learns from translated `rows` which words a corpus translates."""

    def __init__(self, rows: Sequence[Row]) -> None:
        source = Counter(_WORD.findall(" ".join(row[1] for row in rows).lower()))
        target = Counter(_WORD.findall(" ".join(row[2] for row in rows).lower()))
        totals, on_both = source + target, source & target
        self._shared = {w for w, n in on_both.items() if n >= _MIN_SHARE_ON_EACH_SIDE * totals[w]}
        self._translated = {w for w, n in totals.items() if n >= _MIN_OCCURRENCES} - self._shared

    def is_untranslated(self, text: str) -> bool:
        """Return whether `text`, which stands on both sides of a pair, needs a translation."""
        words = _WORD.findall(_LITERAL.sub(" ", text))
        if text.isupper() and len(words) > _MAX_WORDS_IN_ACRONYMS:
            words = [word.lower() for word in words]
        uncapitalized = [word for word in words if word == word.lower()]
        ordinary = [word for word in uncapitalized if word not in self._shared]
        if 2 * len(ordinary) <= len(uncapitalized):  # as between closely related languages
            return False
        # "Thank you" ends with a word that the corpus translates, and "Bank of America" does not.
        is_phrase = len(words) > 1 and words[-1] in self._translated
        return is_phrase or len(ordinary) >= MIN_UNTRANSLATED_WORDS
