"""This module computes the error rates by which transcripts of speech are scored."""

import unicodedata
from collections.abc import Sequence

import regex

_APOSTROPHES, _PUNCTUATION = regex.compile("['\u2019]"), regex.compile(r"\p{P}")


def compute_error_rates(hypotheses: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Return the word and character error rates in percent. Case and punctuation do not count.

    Spaces do not count as characters, so the CER suits scripts that use them loosely or not at all.
    """
    import jiwer

    wanted, found = ([*map(_normalize, side)] for side in (references, hypotheses))
    words = jiwer.wer(wanted, found)
    wanted, found = ([line.replace(" ", "") for line in side] for side in (wanted, found))
    return {"wer": 100.0 * words, "cer": 100.0 * jiwer.cer(wanted, found)}


def _normalize(text: str) -> str:
    plain = _APOSTROPHES.sub("", unicodedata.normalize("NFKC", text).lower())
    return " ".join(_PUNCTUATION.sub(" ", plain).split())
