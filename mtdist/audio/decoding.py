"""This module decodes audio files with libsndfile, and resamples them with soxr."""

import importlib.util
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtdist.errors import ConfigError, DataError

Samples = NDArray[np.float32]

SAMPLE_RATE = 16_000
_LIBRARIES = ("soundfile", "soxr", "jiwer")
# libsndfile reads what there is of a WAV or Ogg file that was cut off, and says so only in its log.
# A WAV that was written to a pipe states a size of 0, or one of ten digits.
_CUT_OFF = re.compile(r"data : [1-9]\d{0,8} \(should be|Junk after the last page")
_MIN_DECODED_SHARE = 0.9


class ClipError(DataError):
    """An audio file cannot be used. Such files are counted by their `cause`."""

    def __init__(self, path: Path, cause: str, detail: str = "") -> None:
        name = repr(os.path.realpath(path) if os.path.islink(path) else str(path))  # noqa: PTH114
        super().__init__(f"The clip {name} is {cause}{f' ({detail})' * bool(detail)}.")
        self.cause = cause


def require_audio_libraries() -> None:
    """Refuse to go on without the `speech` extra."""
    if missing := [name for name in _LIBRARIES if not importlib.util.find_spec(name)]:
        raise ConfigError(f"Speech needs: pip install {' '.join(missing)}")


def read_file(path: Path) -> bytes:
    """Return the bytes of an audio file."""
    with _open_file(path) as file:
        return file.read()


def decode(
    path: Path, start: float = 0, seconds: float | None = None, content: bytes | None = None
) -> Samples:
    """Return a stretch of a file in mono at `SAMPLE_RATE`. `content` may hold the file's bytes."""
    import soxr

    with _open_audio(path, content) as audio:
        first = round(start * audio.samplerate)
        wanted = audio.frames - first
        wanted = wanted if seconds is None else min(wanted, round(seconds * audio.samplerate))
        if first:
            audio.seek(first)
        samples = audio.read(wanted, dtype="float32", always_2d=True).mean(1)
        # An MP3 of constant bit rate may have no header, so its length is only an estimate.
        is_short = len(samples) < _MIN_DECODED_SHARE * wanted and "constant" not in audio.extra_info
        if is_short or _CUT_OFF.search(audio.extra_info):
            raise ClipError(path, "damaged", "it is cut off")
        if not (len(samples) and np.isfinite(samples).all()):
            raise ClipError(path, "damaged", "it holds no sound")
        resampled: Samples = soxr.resample(samples, audio.samplerate, SAMPLE_RATE)
    return resampled


def measure_seconds(path: Path) -> float:
    """Return the length that a file's header states."""
    with _open_audio(path) as audio:
        return float(audio.frames / audio.samplerate)


@contextmanager
def _open_audio(path: Path, content: bytes | None = None) -> Iterator[Any]:
    import soundfile

    try:
        with (
            _open_file(path) if content is None else io.BytesIO(content) as file,
            soundfile.SoundFile(file) as audio,
        ):
            yield audio
    except soundfile.LibsndfileError as error:
        detail = f"{error.error_string.rstrip('.')}; mtdist reads WAV, FLAC, MP3 and Ogg"
        raise ClipError(path, "damaged", detail) from None


@contextmanager
def _open_file(path: Path) -> Iterator[io.BufferedReader]:
    if not os.path.isfile(path):  # noqa: PTH113  (pathlib raises for a name that is too long)
        raise ClipError(path, "missing")
    try:
        # libsndfile's wrapper would take a file whose name ends with .raw for one without a header.
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
            yield file
    except OSError as error:
        raise ClipError(path, "unreadable", error.strerror or "") from None
