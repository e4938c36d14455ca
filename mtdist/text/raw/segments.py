"""This module turns lines of text into the segments that a model translates, and back.

Spans are marked first, so that no cut falls inside one. Then a line is split into sentences, each
is folded if it is in capitals, and one that is too long for the model is halved until it fits.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import regex

from mtdist.audio.clips import Clip
from mtdist.config.sections.decoding import SearchConfig
from mtdist.errors import ConfigError
from mtdist.text.raw.case import CaseFolder, FoldedText, write_capitals
from mtdist.text.raw.foreign_names import NameFinder
from mtdist.text.raw.placeholders import (
    PLACEHOLDERS,
    has_placeholders,
    insert_placeholders,
    restore_spans,
)
from mtdist.text.raw.sentences import find_list_marker, halve, join_sentences, split_sentences
from mtdist.text.raw.spans import MarkedText, mark_spans
from mtdist.text.tokenizer import LanguagePair, Tokenizer

# A length limit that cuts the translation of so short a sentence is what the user has asked for.
_SHORT_SENTENCE_TOKENS = 50
_TARGET_TOKENS_PER_SOURCE_TOKEN = 1.25
_MAX_NAME_LETTERS = 25
_MIN_TEXT_TOKENS = 2

_LANGUAGE_TAG = regex.compile(r"<2[\w-]+>|>>[\w-]+<<|__[a-z]{2,3}(?:[_-]\w+)?__")
_BRACKETED = regex.compile(r"<.+>|\[.+\]")
_BROKEN_BYTES = regex.compile(r" \ufffd+(?!\S)|\ufffd")  # byte pieces that spell no character
_PLAIN_PUNCTUATION = {"\u2018": "'", "\u2019": "'", "“": '"', "”": '"', "\u2013": "-", "…": "..."}


@dataclass(frozen=True, eq=False)
class Segment:
    """A segment is the part of a line that the model translates at once: as a rule, a sentence."""

    marked: MarkedText
    source: list[int] | Clip
    """What the model reads, with any tag or prompt. It is empty if the text needs no model."""
    tag: str = ""
    """The tag that the user put before the line, and a space."""
    may_split: bool = False
    is_in_capitals: bool = False
    edges: tuple[str, str] = ("", "")
    """What stands before and after the text, such as a bullet or emoji. The model never sees it."""
    is_raw: bool = True


class Segmenter(ABC):
    """A segmenter prepares lines for one model and one direction. It does no search."""

    def __init__(self, tokenizer: Tokenizer, languages: LanguagePair) -> None:
        self._tokenizer, self._languages = tokenizer.with_direction(languages), languages
        self.frame = tokenizer.get_source_frame(languages)
        self.target_prefix = tokenizer.get_target_prefix(languages)

    def segment(self, lines: Iterable[str]) -> "SegmentedLines":
        """Return the segments of these lines."""
        return SegmentedLines(self, [self.segment_line(line) for line in lines])

    @abstractmethod
    def segment_line(self, line: str) -> list[Segment]:
        """Return the segments of one line."""

    @abstractmethod
    def shorten(self, segment: Segment) -> list[Segment]:
        """Return the parts of a segment whose translation was cut, or none if it is short."""

    @abstractmethod
    def decode(self, segment: Segment, ids: Iterable[int] = ()) -> str:
        """Return the translation of a segment, from the model's output for it."""

    def is_unreadable(self, segment: Segment) -> bool:
        """Return whether a segment holds something that the model cannot read."""
        return False

    def _decode_raw(self, ids: Iterable[int]) -> str:
        return _BROKEN_BYTES.sub("", self._tokenizer.decode(ids)).strip()


class LineSegmenter(Segmenter):
    """This segmenter cuts lines of text into sentences.

    A segment has at most `max_tokens`, unless `splits` is off or its line is not raw text.
    """

    def __init__(
        self, tokenizer: Tokenizer, languages: LanguagePair, max_tokens: int, splits: bool = True
    ) -> None:
        super().__init__(tokenizer, languages)
        self._max_tokens, self._splits = max_tokens, splits
        self._symbols = frozenset(tokenizer.list_tokens("source"))
        self._copies_spans = has_placeholders(tokenizer)
        self._names = NameFinder(tokenizer, languages.source)
        self._case = CaseFolder(self._tokenizer, languages.source)
        self._plain_punctuation = str.maketrans(
            {mark: plain for mark, plain in _PLAIN_PUNCTUATION.items() if mark not in self._symbols}
        )

    def segment_line(self, line: str) -> list[Segment]:
        if not (line and self._tokenizer.is_raw_text(line)):
            return [Segment(MarkedText(line), self._encode(line), is_raw=False)]
        tag, text = self._take_tag(line)
        marked = self._names.mark(mark_spans(text)) if self._copies_spans else mark_spans(text)
        by_sentence = self._splits and not self._tokenizer.reads_paragraphs
        parts = split_sentences(marked.text, self._languages.source) if by_sentence else []
        sentences = marked.distribute(parts or [marked.text])
        return [segment for sentence in sentences for segment in self._fit(sentence, tag)]

    def shorten(self, segment: Segment) -> list[Segment]:
        is_long = len(segment.source) > _SHORT_SENTENCE_TOKENS + self.frame.size
        return self._halve(segment) if segment.may_split and is_long else []

    def decode(self, segment: Segment, ids: Iterable[int] = ()) -> str:
        marked, (before, after) = segment.marked, segment.edges
        if not segment.source:
            return (before + marked.unmark() * self._copies_spans + after).strip()
        if not segment.is_raw:
            return self._tokenizer.decode(ids)
        text = self._decode_raw(ids)
        if segment.is_in_capitals:
            kept = PLACEHOLDERS if self._copies_spans else marked.spans
            text = write_capitals(text, self._languages.target, kept)
        if self._copies_spans:
            text = restore_spans(text, marked)
        return (before + text + after).strip()

    def is_unreadable(self, segment: Segment) -> bool:
        """Return whether a segment has unknown tokens, or more foreign text than a name."""
        assert isinstance(segment.source, list)
        copied = [c for span in segment.marked.spans for c in span if not c.isascii()]
        has_foreign_text = sum(map(str.isalpha, copied)) > _MAX_NAME_LETTERS
        return has_foreign_text or self._tokenizer.special_ids.unk in segment.source

    def _take_tag(self, line: str) -> tuple[str, str]:
        word, _, rest = line.partition(" ")
        is_tag = (
            _LANGUAGE_TAG.fullmatch(word)
            or (word in self._symbols and word not in PLACEHOLDERS and _BRACKETED.fullmatch(word))
            or self._tokenizer.is_whole_word(word)
        )
        return (f"{word} ", rest) if is_tag and rest and not self.frame.size else ("", line)

    def _fit(self, marked: MarkedText, tag: str) -> list[Segment]:
        segment = self._make_segment(marked, tag)
        is_too_long = len(segment.source) > self._max_tokens
        lacks_placeholders = self._copies_spans and len(segment.marked.spans) > len(PLACEHOLDERS)
        must_split = segment.may_split and (is_too_long or lacks_placeholders)
        return self._halve(segment) if must_split else [segment]

    def _halve(self, segment: Segment) -> list[Segment]:
        marked = segment.marked
        if len(marked.text) == 1:  # a span that the model must spell out, and that is too long
            marked = MarkedText(marked.unmark())
        halves = marked.distribute(halve(marked.text, self._languages.source))
        parts = [part for half in halves for part in self._fit(half, segment.tag)]
        before, after = segment.edges
        parts[0] = replace(parts[0], edges=(before + parts[0].edges[0], parts[0].edges[1]))
        parts[-1] = replace(parts[-1], edges=(parts[-1].edges[0], parts[-1].edges[1] + after))
        return parts

    def _make_segment(self, marked: MarkedText, tag: str) -> Segment:
        if self._copies_spans:
            if not any(map(str.isalpha, marked.text)):
                return Segment(marked, [])
            marker = find_list_marker(marked.text, self._languages.source)
            item = MarkedText(marked.text.removeprefix(marker), marked.spans)
            marked, (before, after) = item.take_outer_emoji()
            marked, edges = marked.merge_lists(), (marker + before, after)
        else:
            marked, edges = marked.take_unreadable_emoji(self._is_readable)
        fold = self._case.fold if self._tokenizer.has_subword_model else FoldedText
        text, is_in_capitals = fold(marked.text)
        if self._copies_spans:
            text = insert_placeholders(text.translate(self._plain_punctuation))
        else:
            text = MarkedText(text, marked.spans).unmark()
        may_split = self._splits and len(marked.text if self._copies_spans else text) > 1
        source = self._encode(tag + text)
        return Segment(marked, source, tag, may_split, is_in_capitals, edges)

    def _is_readable(self, text: str) -> bool:
        return self._tokenizer.special_ids.unk not in self._encode(text)

    def _encode(self, text: str) -> list[int]:
        (ids,) = self._tokenizer.encode([text])
        return self.frame.wrap(ids) if len(ids) > 1 else []


@dataclass(frozen=True)
class SegmentedLines:
    """This class holds a model's input for some lines, and makes lines of its output."""

    segmenter: Segmenter
    lines: list[list[Segment]]

    @property
    def segments(self) -> list[Segment]:
        """The segments that need the model."""
        return [segment for line in self.lines for segment in line if segment.source]

    def join(self, outputs: Sequence[Sequence[int]]) -> list[str]:
        """Return one translation for each line, given the model's output for each segment."""
        remaining, decode = iter(outputs), self.segmenter.decode
        return [
            join_sentences([decode(s, next(remaining) if s.source else ()) for s in line])
            for line in self.lines
        ]


def compute_segment_limit(
    search: SearchConfig, max_source_positions: int, max_target_positions: int, frame_size: int = 0
) -> int:
    """Return the most tokens in a source that the model can read, and has room to translate.

    They include the `frame_size` tokens of its tags or its prompt.
    """
    if frame_size and frame_size + _MIN_TEXT_TOKENS > max_source_positions:
        raise ConfigError(
            f"The prompt takes {frame_size} tokens, and leaves too few of the "
            f"{max_source_positions} that a source may have (--max-source-positions)."
        )
    room = max_target_positions / _TARGET_TOKENS_PER_SOURCE_TOKEN
    if search.max_len_a < 1:  # otherwise the length limit grows with the source
        allowed = search.max_len_b / (_TARGET_TOKENS_PER_SOURCE_TOKEN - search.max_len_a)
        room = min(room, max(allowed, _SHORT_SENTENCE_TOKENS))
    return min(max_source_positions, frame_size + int(room))
