"""This module turns a user's lines into what a model reads: ids of text, or clips of speech."""

import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mtdist.audio.clips import Clip, split_into_clips
from mtdist.audio.decoding import require_audio_libraries
from mtdist.config.sections.decoding import SearchConfig
from mtdist.data.clips import Clips
from mtdist.data.corpus import Indices, Sentences, SentencesInMemory
from mtdist.text.raw.segments import LineSegmenter, Segment, Segmenter, compute_segment_limit
from mtdist.text.raw.spans import MarkedText
from mtdist.text.tokenizer import LanguagePair, Tokenizer

_SHORT_CLIP_SECONDS = 10  # if the text of such a clip reaches the length limit, the model is stuck


class ClipSegmenter(Segmenter):
    """This segmenter takes each line for the path of an audio file, and cuts that at pauses."""

    def __init__(self, tokenizer: Tokenizer, languages: LanguagePair) -> None:
        require_audio_libraries()
        super().__init__(tokenizer, languages)

    def segment_line(self, line: str) -> list[Segment]:
        clips = split_into_clips(Path(line)) if line else []
        for clip in clips:
            clip.read()  # so that a damaged file fails by itself, and not with its batch
        return [Segment(MarkedText(""), clip) for clip in clips]

    def shorten(self, segment: Segment) -> list[Segment]:
        clip = segment.source
        assert isinstance(clip, Clip)
        if clip.seconds <= _SHORT_CLIP_SECONDS:
            return []
        halves = clip.cut_at_pause(clip.seconds / 3, 2 * clip.seconds / 3)
        return [Segment(segment.marked, half) for half in halves]

    def decode(self, segment: Segment, ids: Iterable[int] = ()) -> str:
        return self._decode_raw(ids)


def make_segmenter(
    tokenizer: Tokenizer,
    languages: LanguagePair,
    search: SearchConfig,
    max_positions: tuple[int, int],
    *,
    splits: bool,
) -> Segmenter:
    """Return the segmenter for one direction of a model with these limits on its two sides."""
    if tokenizer.reads_speech:
        return ClipSegmenter(tokenizer, languages)
    frame_size = tokenizer.get_source_frame(languages).size
    limit = compute_segment_limit(search, *max_positions, frame_size)
    return LineSegmenter(tokenizer, languages, limit, splits)


class TruncatedSentences(Sentences):
    """This sequence cuts sentences to `limit` ids as they are read.

    A sentence loses the end of its text, but keeps its prompt's suffix and its EOS id.
    """

    def __init__(self, whole: Sentences, limit: int, suffix_size: int = 0) -> None:
        self._whole, self._limit, self._kept_end = whole, limit, suffix_size + 1
        self.lengths = whole.lengths.clip(max=limit)
        self.checksum = zlib.crc32(self.lengths.tobytes(), whole.checksum)

    def __getitem__(self, index: int) -> Indices:  # type: ignore[override]
        ids = self._whole[index]
        excess = np.s_[self._limit - self._kept_end : -self._kept_end]
        return np.delete(ids, excess) if len(ids) > self._limit else ids


def fit_sources(sources: Sequence[list[int] | Clip], limit: int, suffix_size: int) -> Sentences:
    """Return the sources of some segments, with at most `limit` ids in each that is text."""
    if clips := [source for source in sources if isinstance(source, Clip)]:
        return Clips.from_list(clips)
    texts = [source for source in sources if isinstance(source, list)]
    return TruncatedSentences(SentencesInMemory(texts), limit, suffix_size)
