"""This module checks the clips of a run's corpora, and gathers the good ones by their checksums.

From here on, the source of a pair is its clip's checksum. So cleaning, holding out, the cache and
the comparison between nodes all follow a clip's content, and not its path.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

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

_CHECKSUMS_FILE, _LEFT_OUT_FILE = "checksums.json", "left_out.jsonl"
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
        check_all = partial(_write_results, paths, f"checking the clips of {corpus.name}")
        # Hashing all clips again would delay each resume. A clip is verified whenever it is read.
        folder = self._cache.get("checks", [[path, _stamp(path)] for path in paths], check_all)
        usable: dict[str, str] = json.loads((folder / _CHECKSUMS_FILE).read_text())
        _report_faults(corpus, folder / _LEFT_OUT_FILE, len(paths))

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


def _stamp(path: str) -> tuple[int, int, int] | None:
    """Return values that change whenever the file does."""
    with suppress(OSError):
        status = Path(path).stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _check_clip(path: str) -> dict[str, str]:
    """Return the `checksum` of a usable clip, and otherwise the `cause` and a `message`."""
    try:
        samples = decode(Path(path), seconds=MAX_SECONDS + 1)
        if len(samples) > _TOLERATED_SECONDS * SAMPLE_RATE:
            raise ClipError(Path(path), f"longer than {MAX_SECONDS} seconds")
        return {"path": path, "checksum": compute_checksum(read_file(Path(path)))}
    except ClipError as error:
        return {"path": path, "cause": error.cause, "message": str(error)}


def _write_results(paths: Sequence[str], activity: str, folder: Path) -> None:
    """Check the clips on all cores."""
    blocks = (paths[start : start + _BLOCK_FILES] for start in range(0, len(paths), _BLOCK_FILES))
    by_block = map_in_order(lambda block: [*map(_check_clip, block)], blocks, count_cores())
    results = []
    with closing(by_block), show_progress_bar(activity, len(paths)) as advance:
        for _, found in by_block:
            results += found
            advance(len(found))
    checksums = {result["path"]: result["checksum"] for result in results if "checksum" in result}
    (folder / _CHECKSUMS_FILE).write_text(json.dumps(checksums))
    faults = (f"{json.dumps(result)}\n" for result in results if "cause" in result)
    (folder / _LEFT_OUT_FILE).write_text("".join(faults))


def _report_faults(corpus: TextCorpus, listing: Path, total: int) -> None:
    faults = [*map(json.loads, listing.read_text().splitlines())]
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
