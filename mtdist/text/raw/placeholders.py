"""This module puts symbols in place of the spans that a translation must keep, and puts them back.

A small model garbles a URL that it copies piece by piece, but it reliably copies one symbol.
"""

from itertools import cycle

import regex

from mtdist.text.raw.sentences import SPAN_MARK
from mtdist.text.raw.spans import WORD_CHARACTER, MarkedText
from mtdist.text.scripts import CJK
from mtdist.text.tokenizer import Tokenizer

PLACEHOLDERS = tuple(f"<span{number}>" for number in range(1, 7))

_PLACEHOLDER = regex.compile(rf"( ?)({'|'.join(PLACEHOLDERS)})")
_MARK = regex.compile(SPAN_MARK)
_WORD_OR_MARK = regex.compile(rf"{WORD_CHARACTER}|{SPAN_MARK}", regex.V1)
_WORD_END = regex.compile(rf"^|(?<=\S)(?= )|(?<=[{CJK}]\p{{P}})(?=.)|$")
_FINAL_PUNCTUATION = regex.compile(r"(?r)\s*[\p{Sentence_Terminal}…]*$")


def has_placeholders(tokenizer: Tokenizer) -> bool:
    """Return whether the model has the placeholders, and so was trained to copy them."""
    return set(PLACEHOLDERS).issubset(tokenizer.list_tokens("source"))


def insert_placeholders(text: str) -> str:
    """Return a marked text with a placeholder for each mark. After the last, they start again."""
    placeholders = cycle(PLACEHOLDERS)
    return _MARK.sub(lambda _: next(placeholders), text)


def restore_spans(translation: str, source: MarkedText) -> str:
    """Return a translation that holds each of the source's spans once, and no placeholder."""
    text, indices = _mark_placeholders(translation, source)
    offsets = [mark.start() for mark in _MARK.finditer(source.text)]
    for index in sorted(set(range(len(offsets))).difference(indices)):
        place = _choose_place(text, source.text, offsets[index])
        # A span that the model has dropped goes after the one that comes before it in the source.
        if index:
            marks = [mark.end() for mark in _MARK.finditer(text)]
            place = max(place, marks[indices.index(index - 1)])
        indices.insert(text.count(SPAN_MARK, 0, place), index)
        text = f"{text[:place]} {SPAN_MARK}{text[place:]}".strip()
    remaining = iter(indices)

    def restore(mark: regex.Match[str]) -> str:
        index, start = next(remaining), mark.start()
        # A span that runs into a word, where it did not in the source, would be another span.
        before, after = (
            " " * (_touches(text, start + side) > _touches(source.text, offsets[index] + side))
            for side in (-1, 1)
        )
        return before * (text[start - 1] != SPAN_MARK) + source.spans[index] + after

    return _MARK.sub(restore, text)


def _mark_placeholders(translation: str, source: MarkedText) -> tuple[str, list[int]]:
    """Return a translation with marks for its placeholders, and the index of each mark's span.

    A placeholder that the model has invented or repeated is removed.
    """
    indices, count = list[int](), len(PLACEHOLDERS)
    unused = {p: iter(range(i, len(source.spans), count)) for i, p in enumerate(PLACEHOLDERS)}

    def mark(match: regex.Match[str]) -> str:
        if (index := next(unused[match[2]], None)) is None:
            return match[1] * bool(_WORD_OR_MARK.match(match.string, match.end()))
        indices.append(index)
        return match[1] + SPAN_MARK

    return _PLACEHOLDER.sub(mark, translation.replace(SPAN_MARK, "")).strip(), indices


def _choose_place(translation: str, source: str, offset: int) -> int:
    """Return the word end that is as far into a translation as a span is into its source."""
    if _FINAL_PUNCTUATION.fullmatch(source, offset + 1):
        end = _FINAL_PUNCTUATION.match(translation) if source[offset + 1 :] else None
        return end.start() if end else len(translation)
    goal = offset / len(source) * len(translation)
    ends = (match.start() for match in _WORD_END.finditer(translation))
    return min(ends, key=lambda end: abs(end - goal))


def _touches(text: str, offset: int) -> bool:
    return offset >= 0 and bool(_WORD_OR_MARK.match(text, offset))
