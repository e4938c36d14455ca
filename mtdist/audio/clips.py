"""This module defines a clip, which is a speech model's source, and cuts long files into clips."""

import hashlib
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mtdist.audio.decoding import (
    SAMPLE_RATE,
    ClipError,
    Samples,
    decode,
    measure_seconds,
    read_file,
)

MAX_SECONDS = 30
CLIP_POSITIONS = 1500
"""The encoder pads every clip to `MAX_SECONDS`, so each counts as this many source tokens."""

_MIN_SECONDS_BEFORE_CUT = 20
_MIN_SECONDS_AFTER_CUT = 1
_PAUSE_SECONDS = 0.2


@dataclass(frozen=True)
class Clip:
    """A clip is a stretch of an audio file. It is decoded only when it is read."""

    path: Path
    start: float = 0
    seconds: float = MAX_SECONDS
    checksum: str | None = None
    """The checksum that the file must have, if it is part of a run's data."""
    decoding: Future[Samples] | None = None
    """The samples, if a thread has begun to decode them."""

    def __len__(self) -> int:
        return CLIP_POSITIONS

    def read(self) -> Samples:
        """Return the samples, of which there are at most `MAX_SECONDS`."""
        if self.decoding:
            return self.decoding.result()
        content = read_file(self.path) if self.checksum else None
        if content is not None and compute_checksum(content) != self.checksum:
            remedy = "Nothing was trained on it. Run the command again"
            raise ClipError(self.path, "no longer what it was when the run started", remedy)
        return decode(self.path, self.start, self.seconds, content)[: MAX_SECONDS * SAMPLE_RATE]

    def cut_at_pause(self, earliest: float, latest: float) -> tuple["Clip", "Clip"]:
        """Cut at the quietest moment between two times, which count from the clip's start."""
        samples = decode(self.path, self.start + earliest, latest - earliest)
        size = min(len(samples), round(_PAUSE_SECONDS * SAMPLE_RATE))
        energies = np.cumsum(np.square(np.append(0, samples)), dtype=np.float64)
        first = int((energies[size:] - energies[:-size]).argmin())
        cut = earliest + (first + size / 2) / SAMPLE_RATE
        after = replace(self, start=self.start + cut, seconds=self.seconds - cut)
        return replace(self, seconds=cut), after


def compute_checksum(content: bytes) -> str:
    """Return the checksum by which a run knows a file, whatever its path."""
    return hashlib.sha256(content).hexdigest()[:32]


def split_into_clips(path: Path) -> list[Clip]:
    """Return a file of any length as clips, which end in pauses where there are any."""
    clips, rest = [], Clip(path, seconds=measure_seconds(path))
    while rest.seconds > MAX_SECONDS:
        latest = min(MAX_SECONDS, rest.seconds - _MIN_SECONDS_AFTER_CUT)
        clip, rest = rest.cut_at_pause(_MIN_SECONDS_BEFORE_CUT, latest)
        clips.append(clip)
    return [*clips, rest]
