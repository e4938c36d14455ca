"""This module matches a user's language code with the codes that a model has."""

import difflib
from collections.abc import Collection

import langcodes
from langcodes.data_dicts import MACROLANGUAGES

from mtdist.errors import ConfigError

_SUGGESTIONS = 3


class UnknownLanguageError(ConfigError):
    """A model does not know a language, which fine-tuning could add."""

    def __init__(self, code: str, finding: str) -> None:
        super().__init__(
            f"{finding}\nTo teach it that language, train with --add-languages {code}."
        )


def find_code(code: str, known: Collection[str]) -> str:
    """Return the one code in `known` that names the same language as `code`."""
    if code in known:
        return code
    parsed = _parse(code)
    matches = (
        [other for other in known if parsed and _parse(other) == parsed]
        or [other for other in known if is_same_language(code, other)]
        or [other for other in known if _find_macrolanguage(other) == str(parsed)]
    )
    if len(matches) > 1:
        raise ConfigError(
            f"The model has several codes for {code}: {', '.join(sorted(matches))}. "
            "Use one of these in its place."
        )
    if matches:
        return matches[0]
    nearest = [other for other in known if _find_language(other) == _find_language(code)]
    nearest = nearest or difflib.get_close_matches(code, known, _SUGGESTIONS, cutoff=0.3)
    hint = f" The nearest codes are {', '.join(map(_describe, nearest))}." if nearest else ""
    raise UnknownLanguageError(code, f"The model has no code for {_describe(code)}.{hint}")


def is_same_language(wanted: str, offered: str) -> bool:
    """Return whether `offered` is the `wanted` language, in any script that `wanted` implies."""
    if _find_language(wanted) != _find_language(offered):
        return False
    ours, theirs = _parse(wanted), _parse(offered)
    if not (ours and theirs and (ours.script or ours.territory)):
        return True
    return ours.maximize().script == theirs.maximize().script


def name_language(code: str) -> str | None:
    """Return the English name of a language, or None if the code is not a registered one."""
    language = _parse(code)
    return language.language_name() if language else None


def name_variety(code: str) -> str:
    """Return a name with the code's script or territory, such as "Portuguese (Brazil)"."""
    language = _parse(code)
    return language.display_name() if language else code


def _find_macrolanguage(code: str) -> str | None:
    """Return "no" for "nob_Latn", or None for a language that is no member of another."""
    return MACROLANGUAGES.get(_find_language(code))


def _find_language(code: str) -> str:
    """Return "ar" for "ar", "ara" or "arb_Arab". A code of no language stays as it is."""
    language = _parse(code)
    return language.prefer_macrolanguage().language or code if language else code


def _parse(code: str) -> langcodes.Language | None:
    code = code.removesuffix("_XX")  # mBART's territory for a language of many countries
    return langcodes.get(code) if langcodes.tag_is_valid(code) else None


def _describe(code: str) -> str:
    return f"{code} ({name})" if (name := name_language(code)) else code
