"""This module splits lines of raw text into sentences, and joins their translations.

sentencex proposes the boundaries. A false one spoils a translation more than a missed one does, so
those that may follow an abbreviation, an ordinal or a quotation within a sentence are passed over.
The parts of a text always add up to the whole text.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import regex
import sentencex

from mtdist.text.scripts import CJK, normalize_language

SPAN_MARK = "\ufffc"
"""Unicode's object replacement character stands for a span that must not be cut, such as a URL."""

_LONG_SENTENCE_CHARACTERS = 160
_LONG_THAI_CHARACTERS = 250
_CONTEXT_CHARACTERS = 12
_ORDINALS_WITH_DOT = frozenset("bs cs da de et fi hr hu is lv nb nn no pl sk sl sr tr".split())

_GAP = regex.compile(rf"[^\p{{L}}\p{{M}}\p{{N}}{SPAN_MARK}]+")
_TEXT = regex.compile(rf"[\p{{L}}{SPAN_MARK}]")
_QUOTE = regex.compile(r"[\"'\p{Pi}\p{Pf}\p{Ps}\p{Pe}]")
_APOSTROPHE = regex.compile(r"(?<=\p{L})['\u2019](?=\p{L})")
_TYPED_ETHIOPIC_STOP = regex.compile(r"(?<=\p{Ethiopic}\s?)(?:፡፡|::)")
_END = regex.compile(
    r"(?P<stop>(?:[\p{Sentence_Terminal}…;\u037e]|፡፡|::)++)"
    r"(?P<quotes>(?:[\p{Pe}\p{Pf}]|\s»(?!\S)|[\"'\p{Pi}]++(?!\S))*+)\s*"
)
_INITIAL_OR_TITLE = r"\p{LC}|\p{Lu}[b-df-hj-np-tv-xz]{1,3}|MS|MRS?"  # such as "J", "Ms" and "Sgt"
_UNKNOWN_TO_SENTENCEX = "approx|apt|bspw|ehem|est|ex[ck]l|in[ck]l|max|tel|vol|zzgl"
# In Thai and Ethiopic, a dot ends no sentence.
_ABBREVIATION = regex.compile(
    rf"(?:(?<![\w'\u2019])(?:{_INITIAL_OR_TITLE}|{_UNKNOWN_TO_SENTENCEX})"
    r"|[\p{Thai}\p{Ethiopic}])$"
)
_ORDINAL = regex.compile(r"(?<![\w.,:])(?:\d{1,3}|[IVX]{2,5})$")
_CONTINUES_QUOTE = regex.compile(r"[\p{Ll}\p{Hiragana}\p{Thai}\p{Ethiopic}]")
_NAMES_SPEAKER = regex.compile(r"(?<=[!?]\p{P} )\w+(?: \w+){1,2}\.")  # "Why?" Tom asked.
_LIST_MARKER = regex.compile(r"(?:[-*•]|\d{1,3}\)|(?P<ordinal>\d{1,3}\.)) +")
_THAI_SPACE = regex.compile(r"(?<=\p{Thai}{8}) +(?=\p{Thai}{8})")
_PLACES_TO_CUT = (
    regex.compile(r"[;:]\s+|[\uff1b\uff1a፤]\s*|\s[-\u2013—]\s+"),
    regex.compile(r",\s+|[、\uff0c،፣]\s*"),
    _THAI_SPACE,
    regex.compile(r"\s+"),
    regex.compile(r"\p{P}+"),
    regex.compile(r"\X"),
)
_ENDS_IN_CJK = regex.compile(rf"(?r)(?:[{CJK}]|[。、\uff01\uff1f\uff0c])\p{{P}}*$")


def split_sentences(line: str, language: str) -> list[str]:
    """Return a line's sentences, each with the spaces that follow it."""
    language, sentences = normalize_language(language), []
    for sentence in _cut_at(line, _find_starts(line, language)):
        # sentencex keeps a quotation whole, however many sentences it has.
        is_long = len(sentence) > _LONG_SENTENCE_CHARACTERS
        starts = _find_starts(sentence, language, ignores_quotes=True) if is_long else ()
        for part in _cut_at(sentence, starts):
            sentences += _split_thai(part)
    return sentences


def halve(text: str, language: str) -> list[str]:
    """Cut a text in two near its middle: between sentences, at punctuation, or wherever it can."""
    starts = list(accumulate(map(len, split_sentences(text, language))))[:-1]
    for pattern in _PLACES_TO_CUT:
        starts = starts or _find_middle_cuts(text, pattern)
    return _cut_at(text, [_pick_most_central(text, starts or [len(text) // 2])])


def find_list_marker(sentence: str, language: str) -> str:
    """Return the bullet or the item's number that starts a sentence, with its spaces, or ""."""
    if not (marker := _LIST_MARKER.match(sentence)):
        return ""
    is_ordinal = marker["ordinal"] and normalize_language(language) in _ORDINALS_WITH_DOT
    return "" if is_ordinal else marker[0]


def join_sentences(sentences: Iterable[str]) -> str:
    """Join sentences with a space, or with none after Chinese or Japanese."""
    parts = (s if _ENDS_IN_CJK.match(s) else f"{s} " for s in sentences if s)
    return "".join(parts).removesuffix(" ")


def consists_of_paragraphs(lines: Sequence[str], language: str) -> bool:
    """Return whether most of these lines hold several sentences."""
    sample = lines[:: max(1, len(lines) // 1000)]
    return sum(len(split_sentences(line, language)) > 1 for line in sample) > len(sample) / 2


def _find_starts(text: str, language: str, ignores_quotes: bool = False) -> Iterator[int]:
    """Yield the offset of each sentence but the first."""
    gaps = _propose_gaps(text, language, ignores_quotes)
    # In a chat, sentences may start in lower case. Elsewhere that shows an abbreviation.
    is_casual = text[:1].islower() or sum(text[gap.end()].islower() for gap in gaps) > 1
    first_word = _TEXT.search(text)
    for gap in gaps:
        end = _END.search(text, *gap.span())
        has_words = first_word and first_word.start() < gap.start()  # unlike a list's "1."
        if end and has_words and not _goes_on(end, gap.end(), language, is_casual):
            first_word = _TEXT.search(text, end.end())
            yield end.end()


def _goes_on(end: regex.Match[str], next_word: int, language: str, is_casual: bool) -> bool:
    """Return whether a sentence may go on after the punctuation that seems to `end` it."""
    text = end.string
    if "," in text[end.end() : next_word]:
        return True
    if end["quotes"]:
        return any(pattern.match(text, next_word) for pattern in (_CONTINUES_QUOTE, _NAMES_SPEAKER))
    if end["stop"] == ".":
        before = text[max(0, end.start() - _CONTEXT_CHARACTERS) : end.start()]
        is_ordinal = language in _ORDINALS_WITH_DOT and _ORDINAL.search(before)
        is_in_name = next_word == end.start() + 1 and text[next_word].isascii()  # ASP.NET
        if is_ordinal or is_in_name or _ABBREVIATION.search(before):
            return True
    return text[next_word].islower() and not is_casual and end["stop"][-1] not in "!?"


def _propose_gaps(text: str, language: str, ignores_quotes: bool) -> list[regex.Match[str]]:
    """Return the gaps between two words in which sentencex sees a sentence end."""
    # Each replacement keeps the offsets. A span reads as a word that has no case.
    shown = _APOSTROPHE.sub("x", text).replace(SPAN_MARK, "口")
    shown = _TYPED_ETHIOPIC_STOP.sub("። ", _QUOTE.sub(" ", shown) if ignores_quotes else shown)
    ends = list(accumulate(map(len, sentencex.segment(language, shown))))[:-1]
    return [
        gap
        for gap in (_GAP.finditer(text) if ends else ())
        if gap.end() < len(text) and bisect_right(ends, gap.start()) < bisect_right(ends, gap.end())
    ]


def _split_thai(text: str) -> list[str]:
    """Cut Thai that is too long for one sentence. A space there ends a sentence or a clause."""
    if len(text) <= _LONG_THAI_CHARACTERS or not (cuts := _find_middle_cuts(text, _THAI_SPACE)):
        return [text]
    halves = _cut_at(text, [_pick_most_central(text, cuts)])
    return [part for half in halves for part in _split_thai(half)]


def _find_middle_cuts(text: str, pattern: regex.Pattern[str]) -> list[int]:
    ends = (match.end() for match in pattern.finditer(text))
    return [end for end in ends if len(text) / 5 < end < len(text) * 4 / 5]


def _pick_most_central(text: str, offsets: Iterable[int]) -> int:
    return min(offsets, key=lambda offset: abs(offset - len(text) / 2))


def _cut_at(text: str, offsets: Iterable[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *offsets, len(text)])]
