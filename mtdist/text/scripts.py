"""This module knows which script a language is written in, and which scripts use no spaces."""

import langcodes
import regex

CJK = r"\p{Han}\p{Hiragana}\p{Katakana}ー"
"""These characters, as part of a set in a pattern, stand with no space even between sentences."""
SPACELESS = CJK + r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
"""These characters stand with no space between words."""

# These ISO 15924 codes name a writing system, and not one of Unicode's scripts.
_WRITING_SYSTEMS = {"Jpan": CJK, "Hans": CJK, "Hant": CJK, "Kore": r"\p{Hangul}\p{Han}"}


def normalize_language(code: str) -> str:
    """Return "de" for "de", "deu", "de_DE" or "deu_Latn". A code of no language stays as it is."""
    return (langcodes.get(code).language or code) if langcodes.tag_is_valid(code) else code


def find_usual_script(code: str) -> str:
    """Return the characters of a language's usual script, as part of a set in a pattern."""
    script = langcodes.get(code).maximize().script if langcodes.tag_is_valid(code) else None
    characters = _WRITING_SYSTEMS.get(script or "", rf"\p{{Script={script}}}")
    try:
        regex.compile(f"[{characters}]")
    except regex.error:
        return ""
    return characters
