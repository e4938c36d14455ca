"""This module finds swapped sides, by their scripts or by comparing them with other corpora."""

from collections.abc import Sequence

import regex
from langcodes import Language, tag_is_valid

from mtdist.data.cleaning.profile import Profile, measure_similarity
from mtdist.data.readers.corpus import Row, TextCorpus
from mtdist.text.tokenizer import LanguagePair

KnownCorpus = tuple[TextCorpus, Profile]

_STAND_INS = {"src", "tgt", "trg"}  # ISO 639 has these too, but users do not mean its languages
_CHINESE = {"zh", "cmn", "yue"}
# Kana tell Japanese from Chinese.
_UNICODE_SCRIPTS = {"Jpan": ["Hira", "Kana"], "Kore": ["Hang"], "Hans": ["Hani"], "Hant": ["Hani"]}
_LETTER = regex.compile(r"[\p{L}\p{M}]")
# A language is on the wrong side if that side fits it this well, and this many times better.
_MIN_SCRIPT_SHARE, _SCRIPT_MARGIN = 0.2, 1.7
_MIN_SIMILARITY, _SIMILARITY_MARGIN = 0.35, 1.35


def are_scripts_swapped(languages: LanguagePair, rows: Sequence[Row]) -> bool:
    """Return whether each language that has a single script finds it on the other side."""
    codes = [code.replace("_", "-") for code in languages]
    if not all(tag_is_valid(code) and code.lower() not in _STAND_INS for code in codes):
        return False
    texts = "".join(row[1] for row in rows), "".join(row[2] for row in rows)
    answers = []
    for side, code in enumerate(codes):
        if script := _compile_script(Language.get(code)):
            shares = [len(script.findall(t)) / max(1, len(_LETTER.findall(t))) for t in texts]
            answers.append(shares[1 - side] > max(_MIN_SCRIPT_SHARE, _SCRIPT_MARGIN * shares[side]))
    return bool(answers) and all(answers)


def find_opposite_corpus(
    languages: LanguagePair, profile: Profile, others: Sequence[KnownCorpus]
) -> TextCorpus | None:
    """Return a corpus that has a language on the opposite side, if most that share one do."""
    opposite, comparable = [], 0
    for other, known in others:
        by_language, answers = dict(zip(other.languages, known, strict=True)), []
        for side, language in enumerate(languages):
            if language in by_language and len(by_language) == len(set(languages)) == 2:
                fits = [measure_similarity(own, by_language[language]) for own in profile]
                needed = max(_MIN_SIMILARITY, _SIMILARITY_MARGIN * fits[side])
                answers.append(fits[1 - side] > needed)
        comparable += bool(answers)
        if answers and all(answers):
            opposite.append(other)
    return opposite[0] if 2 * len(opposite) > comparable else None


def _compile_script(language: Language) -> "regex.Pattern[str] | None":
    """Return a pattern for a language's letters, or None if it has several scripts, as Serbian."""
    script = language.assume_script().script or ("Hans" if language.language in _CHINESE else None)
    if script is None:
        return None
    try:
        return regex.compile(
            "|".join(rf"\p{{{s}}}" for s in _UNICODE_SCRIPTS.get(script, [script]))
        )
    except regex.error:  # ISO 15924 has scripts that Unicode lacks
        return None
