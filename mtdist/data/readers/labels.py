"""This module tells what a column's name says, such as `EN`, `en-US`, `Deutsch` or `source`."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # langcodes is imported only where there is a table
    from langcodes import Language

SOURCE, TARGET = 0, 1

_MAX_CHARACTERS = 48
_SOURCE_WORDS = "source src original input ausgangstext quelltext оригинал 原文 원문"
_TARGET_WORDS = (
    "target tgt trg translation translated output reference zieltext übersetzung cible traduction "
    "traducción tradução traduzione перевод 译文 譯文 訳文 번역문"
)
_SIDES = dict.fromkeys(_SOURCE_WORDS.split(), SOURCE) | dict.fromkeys(_TARGET_WORDS.split(), TARGET)
_FILLERS = {"text", "sentence", "sentences", "segment", "string", "version"}
# Words also meet in "sourceText", "textDE", "deText" and "translation.de".
_JOINT = re.compile(r"(?<=[a-z]{3})(?=[A-Z])|(?<=[a-z]{2})(?=Text)|(?<=\w{4})[./](?=\w)")
_WORD = re.compile(r"[^\s_:()\[\]-]+")


class Label(NamedTuple):
    """A label names a language, a side of the pair, both or neither."""

    code: str = ""
    """The words that may name a language, in lower case and with hyphens between them."""
    language: "Language | None" = None
    side: int | None = None
    """SOURCE or TARGET, if the label names a side and no language."""


@lru_cache(maxsize=4096)
def parse_label(text: str) -> Label:
    """Return what a column's name, a key or a language tag stands for."""
    if len(text) > _MAX_CHARACTERS:
        return Label()
    words = _split(text)
    if not (rest := [word for word in words if word not in _SIDES and word not in _FILLERS]):
        sides = [_SIDES[word] for word in words if word in _SIDES]
        return Label("-".join(words), side=sides[0] if sides else None)
    code = "-".join(rest)
    return Label(code, _parse_code(code) or _find_name(rest) or _find_qualified_name(text))


def find_language(labels: Sequence[str], code: str) -> list[int]:
    """Return the indices of the labels that fit a language code best.

    `English` and `eng` fit `en` as well as `en` does, and `en-US` fits it less well.
    """
    wanted = parse_label(code)
    same, related = [], []
    for index, label in enumerate(map(parse_label, labels)):
        if label.code == wanted.code or (label.language and label.language == wanted.language):
            same.append(index)
        elif label.language and wanted.language and _are_related(label.language, wanted.language):
            related.append(index)
    return same or related


def find_side(labels: Sequence[str], side: int) -> list[int]:
    """Return the indices of the labels that name this side and no language."""
    return [index for index, label in enumerate(labels) if parse_label(label).side == side]


def mentions(text: str, code: str, side: int) -> bool:
    """Return whether a few words include the language's name or the side's, as a header's do."""
    if len(words := _split(text)) > 2:  # in a sentence, a short word may be any language's code
        words = [word for word in words if len(word) > 3]
    return len(text) <= _MAX_CHARACTERS and bool(
        find_language(words, code) or find_side(words, side)
    )


def _split(text: str) -> list[str]:
    return _WORD.findall(_JOINT.sub(" ", unicodedata.normalize("NFKC", text)).casefold())


def _parse_code(code: str) -> "Language | None":
    from langcodes import Language, tag_is_valid

    return Language.get(code).prefer_macrolanguage() if tag_is_valid(code) else None


def _find_name(words: Sequence[str]) -> "Language | None":
    """Return the language that has exactly this name, in any language."""
    from langcodes import find

    found: list[Language | None] = []
    for name in (words, words[:-1]):
        try:
            found.append(find(" ".join(name)).prefer_macrolanguage())
        except LookupError:
            found.append(None)
    # langcodes also accepts any text that starts with a name, such as "English breakfast".
    return found[0] if found[0] != found[1] else None


def _find_qualified_name(text: str) -> "Language | None":
    """Return the language of a label such as `English (en-US)` or `Portuguese (Brazil)`."""
    from langcodes import Language

    name, bracket, qualifier = unicodedata.normalize("NFKC", text).partition("(")
    if not (bracket and (language := parse_label(name).language)):
        return None
    words = _split(qualifier)
    for code in ("-".join(words), "-".join([str(language), *words])):
        if (variety := _parse_code(code)) and variety.language == language.language:
            return variety
    with suppress(LookupError):
        return language.update(Language.find_name("territory", " ".join(words)))
    return language


def _are_related(first: "Language", second: "Language") -> bool:
    """Return whether two tags have one language, and do not differ in region or script."""
    if first.language != second.language:
        return False
    if first.territory and second.territory and first.territory != second.territory:
        return False
    are_specific = all(tag.script or tag.territory for tag in (first, second))
    return not are_specific or first.maximize().script == second.maximize().script
