"""This module presents clips as the sources of a corpus, and decodes them ahead of their use."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from mtdist.audio.clips import CLIP_POSITIONS, Clip
from mtdist.audio.decoding import Samples
from mtdist.data.corpus import Indices, Sentences

_THREADS = 4  # decoding and resampling release the interpreter's lock


class Clips(Sentences):
    """This sequence gives a `Clip` where others give ids. Only a speech model reads it."""

    def __init__(self, size: int, get_clip: Callable[[int], Clip], checksum: int = 0) -> None:
        self._get_clip, self.checksum = get_clip, checksum
        self.lengths = np.full(size, CLIP_POSITIONS, np.int32)
        self._threads = ThreadPoolExecutor(_THREADS, "mtdist-audio")
        self._decoding: dict[int, Future[Samples]] = {}

    @classmethod
    def from_list(cls, clips: Sequence[Clip]) -> "Clips":
        return cls(len(clips), clips.__getitem__)

    def __getitem__(self, index: int) -> Clip:  # type: ignore[override]
        return replace(self._get_clip(index), decoding=self._decoding.get(index))

    def prefetch(self, indices: Indices) -> None:
        self._decoding = {
            index: self._decoding.get(index) or self._threads.submit(self._get_clip(index).read)
            for index in dict.fromkeys(indices.tolist())
        }
