"""This module finds the columns of a table of clips, and the files that its rows name."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from mtdist.data.readers.corpus import ReadRows, Row
from mtdist.data.readers.labels import TARGET, find_language, find_side

_AUDIO_LABELS = {"audio", "audio_filepath", "audio_path", "clip", "file", "file_name", "filename"}
_AUDIO_LABELS |= {"path", "wav", "wav_filename"}
_TEXT_LABELS = {"sentence", "text", "transcript", "transcription"}
_CLIPS_FOLDER = "clips"  # as in Common Voice


def find_speech_columns(labels: Sequence[str], language: str) -> tuple[list[int], list[int]]:
    """Return the columns that may hold the paths, and those that may hold the text."""
    names = ["_".join(label.lower().split()) for label in labels]
    # Common Voice's sentence_id would read as "the sentence in Indonesian".
    names = ["" if name.endswith("_id") else name for name in names]
    paths, texts = (
        [index for index, name in enumerate(names) if name in known]
        for known in (_AUDIO_LABELS, _TEXT_LABELS)
    )
    return paths, find_language(names, language) or texts + find_side(names, TARGET)


def locate_clips(read_rows: ReadRows, folder: Path) -> Iterator[Row]:
    """Yield the rows with absolute paths. They are relative to `folder`, or to its clips."""
    folder = folder.absolute()
    for number, name, text in read_rows():
        spellings = dict.fromkeys([name, PureWindowsPath(name).as_posix()])
        paths = [top / each for each in spellings for top in (folder, folder / _CLIPS_FOLDER)]
        yield number, name and str(next(filter(os.path.isfile, paths), paths[0])), text
