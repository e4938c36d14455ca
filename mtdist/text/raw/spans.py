"""This module finds the spans that a translation must keep as they are, such as URLs and emoji."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import regex

from mtdist.text.raw.sentences import SPAN_MARK
from mtdist.text.scripts import SPACELESS
from mtdist.text.subwords.marks import WORD_START

WORD_CHARACTER = rf"[[\p{{L}}\p{{N}}]--[{SPACELESS}]]"
"""This set holds the letters and digits of the scripts that put spaces between words."""

_ONE_EMOJI = r"(?=[\p{Extended_Pictographic}\p{Regional_Indicator}]|[\d#*]\ufe0f?\u20e3)\X"
_EMOJI = regex.compile(rf"(?:{_ONE_EMOJI})(?: ?{_ONE_EMOJI})*")
_PICTURE = regex.compile(r"\p{Emoji_Presentation}|\ufe0f")  # unlike a sign that is read, such as ©
_MARK_BETWEEN_WORDS = regex.compile(rf" ?{SPAN_MARK}(?=(?P<word>[\w{SPAN_MARK}])?)")

_URL_CHARACTER = rf"[^\s<>\"()\p{{Pi}}\p{{Pf}}\p{{So}}\u3000-\u303f\uff00-\uffef{SPACELESS}]"
_URL_REST = (
    rf"(?:{_URL_CHARACTER}|\({_URL_CHARACTER}*+\)|(?<=[/=])[\p{{Han}}\p{{Katakana}}ー]++)+"
    r"(?<![.,;:!?'\]…])"
)
_HOST = rf"(?:{WORD_CHARACTER}[{WORD_CHARACTER}_\-]{{0,62}}+\.){{1,8}}"
# A domain that is also a word, such as "it", more often follows a full stop that lacks its space.
_ENDINGS = "com|org|net|edu|gov|info|io|dev|app|eu|uk|de|fr|ch|nl|cz|pl|ru|cn|jp|br|pdf|txt|png|jpg"
_NUMBER = r"\d{1,3}(?:[ \u00a0\u202f]\d{3}){1,6}(?:[.,]\d+)?(?!\d)|\d++(?:[.,'\u2019]\d++){0,8}+"
_AMOUNT = rf"(?:{_NUMBER})(?:[\-\u2013](?:{_NUMBER}))?"
_HASHTAG = rf"#[\w--[{SPACELESS}]]++(?:-\d++)*+"  # without spaces, nothing shows where one ends
_TIME = r"\d\d?(?:(?:[:.]\d\d)? ?(?i:[ap]m)\b|:\d\d)"
# Small numbers stay with the model, and so do times, since 7:30 pm may become 19:30.
_NO_SPAN = rf"(?:(?:(?:{_TIME}|\d\d?)-)?{_TIME}|\d[.,/\-]\d)(?![.,:/\-]?\d)"
_KINDS = (
    # These are URLs, e-mail addresses, bare domains and files, handles and hashtags, and prices.
    rf"(?i:[a-z]{{2,10}}://|www\.|mailto:){_URL_REST}",
    rf"[{WORD_CHARACTER}_][{WORD_CHARACTER}_.%+'\-]{{0,63}}+@{_HOST}[A-Za-z]{{2,}}",
    rf"{_HOST}(?:[a-z]{{2,6}}(?=/\w)|(?:{_ENDINGS})(?![A-Za-z0-9]))(?:(?=[/?]\w){_URL_REST})?",
    rf"@[{WORD_CHARACTER}_]++(?:[.\-][a-z0-9_]++)*+|{_HASHTAG}(?: {_HASHTAG})*+",
    rf"[A-Z]{{0,2}}\p{{Sc}}\s?{_AMOUNT}|{_AMOUNT}\s?\p{{Sc}}(?!\d)",
    r"(?:\+\d++|\(\d{2,5}\))(?:[ \-]?\(\d++\)|[ \-]\d++(?![:.,]\d)){2,8}+",  # a telephone number
    rf"{_NO_SPAN}(?![A-Za-z]++\d)(*SKIP)(*FAIL)",
    # A code has three digits, and a letter before one of them. "mid-1990s" is a word.
    r"(?=(?:[A-Za-z_/\-]{0,20}+\d){3})(?=[\d_/\-]{0,40}+[A-Za-z][A-Za-z_/\-]{0,20}+\d)"
    r"(?![A-Za-z][a-z]{2,}-)[A-Za-z0-9]++(?:[_/\-][A-Z0-9a-f]++(?![a-z]))*+",
    r"[+v]?\d++(?:[.,:/\-]\d++)++",  # a date, a version, or a number with separators
    r"\d{3}(?: \d{3,4}){1,4}(?!\d)|\d{1,3}(?:[ \u00a0\u202f]\d{3}){1,6}(?!\d)|\+?\d{5,}",
)
# The tokenizer or this package would read these as something other than text.
_RESERVED = rf"<span\d>|<2[\w\-]{{2,12}}>|[{SPAN_MARK}{WORD_START}\ufffd]+"
_SPAN = regex.compile(
    rf"{_RESERVED}|{_EMOJI.pattern}|(?<!{WORD_CHARACTER})(?:{'|'.join(_KINDS)})", regex.V1
)
_LIST = regex.compile(rf"{SPAN_MARK}(?:(?:[,;]? {SPAN_MARK}){{2,}})?")


class MarkedText(NamedTuple):
    """In this text, one `SPAN_MARK` stands in place of each of the spans."""

    text: str
    spans: tuple[str, ...] = ()

    def unmark(self) -> str:
        """Return the text with its spans in place."""
        first, *others = self.text.split(SPAN_MARK, len(self.spans))
        return first + "".join(map("".join, zip(self.spans, others, strict=True)))

    def add_spans(self, matches: Iterable[regex.Match[str]]) -> "MarkedText":
        """Return a copy in which these matches in the text are spans too."""
        earlier, parts, spans, start = iter(self.spans), [], list[str](), 0
        for match in matches:
            parts.append(self.text[start : match.start()])
            spans += [*islice(earlier, parts[-1].count(SPAN_MARK)), match[0]]
            start = match.end()
        return MarkedText(SPAN_MARK.join([*parts, self.text[start:]]), (*spans, *earlier))

    def merge_lists(self) -> "MarkedText":
        """Return a copy in which three or more spans in a row are one, which is easier to copy."""
        spans = iter(self.spans)
        merged = tuple(
            MarkedText(run[0], tuple(islice(spans, run[0].count(SPAN_MARK)))).unmark()
            for run in _LIST.finditer(self.text)
        )
        return MarkedText(_LIST.sub(SPAN_MARK, self.text), merged)

    def take_outer_emoji(self) -> tuple["MarkedText", tuple[str, str]]:
        """Return the text without the emoji at its two ends, and those emoji with their spaces."""
        (text, spans), before, after = self, "", ""
        if text.startswith(SPAN_MARK) and _EMOJI.fullmatch(spans[0]):
            rest = text[1:].lstrip()
            before, text, spans = spans[0] + text[1 : len(text) - len(rest)], rest, spans[1:]
        if text.endswith(SPAN_MARK) and _EMOJI.fullmatch(spans[-1]):
            rest = text[:-1].rstrip()
            after, text, spans = text[len(rest) : -1] + spans[-1], rest, spans[:-1]
        return MarkedText(text, spans), (before, after)

    def take_unreadable_emoji(
        self, is_readable: Callable[[str], bool]
    ) -> tuple["MarkedText", tuple[str, str]]:
        """Return the text without emoji that a model would lose. Inner ones move to its end."""
        pictures = (s for s in self.spans if _EMOJI.fullmatch(s) and _PICTURE.search(s))
        if not (lost := {span for span in pictures if not is_readable(span)}):
            return self, ("", "")
        (text, spans), (before, after) = self.take_outer_emoji()
        remaining = iter(spans)

        def remove(mark: regex.Match[str]) -> str:
            return mark[0] if next(remaining) not in lost else " " * bool(mark["word"])

        kept = tuple(span for span in spans if span not in lost)
        inner = "".join(f" {span}" for span in spans if span in lost)
        return MarkedText(_MARK_BETWEEN_WORDS.sub(remove, text), kept), (before, inner + after)

    def distribute(self, parts: list[str]) -> Iterator["MarkedText"]:
        """Yield each of the parts into which the text was cut, with its own spans."""
        start = 0
        for part in parts:
            end = start + part.count(SPAN_MARK)
            yield MarkedText(part.strip(), self.spans[start:end])
            start = end


def mark_spans(line: str) -> MarkedText:
    """Return a line with a mark in place of each span that its form gives away."""
    return MarkedText(line).add_spans(_SPAN.finditer(line))
