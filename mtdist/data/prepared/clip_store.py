"""This module checks the clips of a run's corpora, and gathers the good ones by their checksums.

From here on, the source of a pair is its clip's checksum. So cleaning, holding out, the cache and
the comparison between nodes all follow a clip's content, and not its path.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from mtdist.audio.clips import MAX_SECONDS, compute_checksum
from mtdist.audio.decoding import (
    SAMPLE_RATE,
    ClipError,
    decode,
    read_file,
    require_audio_libraries,
)
from mtdist.data.cache import Cache
from mtdist.data.process_pool import count_cores, map_in_order
from mtdist.data.readers.columns import quote_cells
from mtdist.data.readers.corpus import TextCorpus
from mtdist.errors import DataError
from mtdist.terminal import show_progress_bar

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LEFT_OUT_FILE = "left_out.jsonl"
_BLOCK_FILES, _NAMES_SHOWN = 64, 3
_TOLERATED_SECONDS = MAX_SECONDS + 0.1  # an MP3 encoder pads a clip of exactly the limit


class ClipStore:
    """A store collects the usable clips of all corpora that it has checked."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._paths = cache, dict[str, str]()

    def check(self, corpus: TextCorpus) -> TextCorpus:
        """Return a corpus of speech with checksums as its sources, and without its bad clips."""
        if not corpus.languages.is_speech:
            return corpus
        require_audio_libraries()
        rows = list(corpus.read_rows())
        paths = list(dict.fromkeys(path for _, path, _ in rows if path))
        checksums = _map_over_files(_hash_clip, paths, f"reading the clips of {corpus.name}")
        write_faults = partial(_write_faults, paths, f"checking the clips of {corpus.name}")
        listing = self._cache.get("faults", [paths, checksums], write_faults) / _LEFT_OUT_FILE
        faults = [*map(json.loads, listing.read_text().splitlines())]
        _report_faults(corpus, faults, len(paths), listing)

        usable = dict(zip(paths, checksums, strict=True))
        for fault in faults:
            del usable[fault["path"]]
        self._paths |= {checksum: path for path, checksum in usable.items()}
        usable[""] = ""  # cleaning counts a row without a clip
        kept = [(number, usable[path], text) for number, path, text in rows if path in usable]
        settings = json.dumps([corpus.settings, compute_checksum(json.dumps(kept).encode())])
        return replace(corpus, settings=settings, read_rows=partial(iter, kept))

    def link(self) -> list[Path]:
        """Return a folder in which a link to each clip has its checksum as its name, if any."""

        def write_links(folder: Path) -> None:
            for checksum, path in self._paths.items():
                (folder / checksum).symlink_to(path)

        return [self._cache.get("clips", self._paths, write_links)] if self._paths else []


def _hash_clip(path: Path) -> str:
    try:
        return compute_checksum(read_file(path))
    except ClipError as error:
        return error.cause


def _find_fault(path: Path) -> dict[str, str] | None:
    try:
        if len(decode(path, seconds=MAX_SECONDS + 1)) > _TOLERATED_SECONDS * SAMPLE_RATE:
            raise ClipError(path, f"longer than {MAX_SECONDS} seconds")
    except ClipError as error:
        return {"path": str(path), "cause": error.cause, "message": str(error)}
    return None


def _write_faults(paths: Sequence[str], activity: str, folder: Path) -> None:
    faults = filter(None, _map_over_files(_find_fault, paths, activity))
    (folder / _LEFT_OUT_FILE).write_text("".join(f"{json.dumps(fault)}\n" for fault in faults))


def _report_faults(
    corpus: TextCorpus, faults: Sequence[dict[str, str]], total: int, listing: Path
) -> None:
    if faults and len(faults) == total:
        raise DataError(
            f"No clip of {corpus.path} can be used. {faults[0]['message']}\nA path is relative to "
            "the table, or to the folder clips beside it."
        )
    by_cause = defaultdict(list)
    for fault in faults:
        by_cause[fault["cause"]].append(Path(fault["path"]).name)
    for cause, names in by_cause.items():
        logger.warning(
            f"{len(names):,} of the {total:,} clips of {corpus.path} are {cause}, and are left "
            f"out: {quote_cells(names[:_NAMES_SHOWN])}. {listing} lists all."
        )


def _map_over_files(function: Callable[[Path], T], paths: Sequence[str], activity: str) -> list[T]:
    """Apply `function` to each file, on all cores."""
    blocks = (paths[start : start + _BLOCK_FILES] for start in range(0, len(paths), _BLOCK_FILES))
    by_block = map_in_order(lambda block: [function(Path(p)) for p in block], blocks, count_cores())
    results = list[T]()
    with closing(by_block), show_progress_bar(activity, len(paths)) as advance:
        for _, found in by_block:
            results += found
            advance(len(found))
    return results
