"""This module turns lines of text into the segments that a model translates, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtdist.config.sections.decoding import SearchConfig
from mtdist.text.tokenizer import LanguagePair, Tokenizer


@dataclass(frozen=True)
class SegmentedLines:
    """This class holds a model's input for some lines, and makes lines of its output."""

    sources: list[list[int]]
    """The ids of every segment that needs the model, with any language tag."""
    _tokenizer: Tokenizer

    def join(self, outputs: Sequence[Sequence[int]]) -> list[str]:
        """Return one translation for each line, given the model's output for each source."""
        return [self._tokenizer.decode(ids) for ids in outputs]


class LineSegmenter:
    """A segmenter prepares lines for one model and one direction. It does no search."""

    def __init__(
        self, tokenizer: Tokenizer, languages: LanguagePair, max_tokens: int, splits: bool = True
    ) -> None:
        self._tokenizer, self._prefix = tokenizer, tokenizer.get_source_prefix(languages)

    def segment(self, lines: Sequence[str]) -> SegmentedLines:
        """Return the segments of these lines."""
        sources = [self._prefix + ids for ids in self._tokenizer.encode(lines)]
        return SegmentedLines(sources, self._tokenizer)


def compute_segment_limit(
    search: SearchConfig, max_source_positions: int, max_target_positions: int
) -> int:
    """Return the most tokens in a source that the model can read and translate in full."""
    return max_source_positions
