"""This module presents text that was prepared in the cache as the data of a run."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mtdist.audio.clips import Clip
from mtdist.config.sections.corpora import CorporaConfig
from mtdist.data.cache import keep_in_use
from mtdist.data.clips import Clips
from mtdist.data.corpus import (
    ConcatenatedSentences,
    CorpusPart,
    Dataset,
    Digest,
    FramedSentences,
    ParallelCorpus,
    RawText,
    Sentences,
    SentencesInMemory,
)
from mtdist.data.databin.indexed import IndexedSentences
from mtdist.data.mixture import compute_repeats
from mtdist.data.prepared.manifest import JudgingSet, Manifest, list_files, read_tokenizer
from mtdist.data.prepared.token_ids import TokenIds, locate_ids
from mtdist.errors import DataError, describe_os_error
from mtdist.text.tokenizer import SIDES


class PreparedDataset(Dataset):
    """This dataset has one shard, which mixes all training corpora and their noisy copies."""

    def __init__(self, folders: Sequence[Path], config: CorporaConfig) -> None:
        self._ids_folder, self._run_folder, *self._clip_folders = folders
        self._config, self._id_files = config, list[Path]()
        try:
            self._manifest = Manifest.read(self._run_folder)
            self.tokenizer = read_tokenizer(self._run_folder, self._manifest.language_pairs)
            self._ids = TokenIds(self._ids_folder)
        except OSError as error:
            raise DataError(
                f"The cache has lost this run's data ({describe_os_error(error)}). Run the same "
                "command again."
            ) from None
        self.shard_locations = [", ".join(dict.fromkeys(p.name for p in self._manifest.training))]
        for folder in folders:
            keep_in_use(folder, self)

    def open_training_corpus(self, shard: int) -> ParallelCorpus:
        training, counts, config = self._manifest.training, self._ids.parts, self._config
        sizes, weights = [count.pairs for count in counts], [part.weight for part in training]
        repeats = compute_repeats(sizes, weights, config.sampling_temperature)
        parts, sources, targets = list[CorpusPart](), list[Sentences](), list[Sentences]()
        self._id_files = [self._ids.counts_file]
        for index, part in enumerate(training):
            noisy_pairs = counts[index].noisy_pairs
            noise_repeats = config.noise_share * repeats[index] * sizes[index] / (noisy_pairs or 1)
            for name, size, count in (
                ("train", sizes[index], repeats[index]),
                ("noise", noisy_pairs, noise_repeats),
            ):
                if size and count:
                    source, target = self._open_sides(index, is_noisy=name == "noise")
                    frame = self.tokenizer.get_source_frame(part.languages)
                    sources.append(FramedSentences(source, *frame) if frame.size else source)
                    tags = self.tokenizer.get_target_prefix(part.languages)
                    targets.append(FramedSentences(target, tags) if tags else target)
                    parts.append(CorpusPart(name, part.languages, size, part.name, count))
        sides = self._open_clips(ConcatenatedSentences(sources)), ConcatenatedSentences(targets)
        return ParallelCorpus("train", *sides, tuple(parts), self.shard_locations[0])

    def open_validation_corpora(self) -> list[ParallelCorpus]:
        return list(map(self._encode_set, self._manifest.valid))

    def open_test_corpora(self) -> list[ParallelCorpus]:
        return list(map(self._encode_set, self._manifest.test))

    def list_opened_files(self) -> list[list[Path]]:
        clips = (sorted(folder.glob("[!.]*")) for folder in self._clip_folders)
        return [self._id_files, list_files(self._run_folder), *clips]

    def compute_digests(self, corpus: ParallelCorpus) -> list[Digest]:
        """Hash the ids, since a node that came by `mtdist join` has nothing else of the text."""
        digests = []
        for path in self._id_files:
            with path.open("rb") as file:  # not with SHA-256, which the list of downloads shows
                digests.append(Digest(*[hashlib.file_digest(file, "blake2b").digest()] * 2))
        return digests

    def _open_sides(self, index: int, *, is_noisy: bool) -> list[IndexedSentences]:
        sides = [
            IndexedSentences(
                locate_ids(self._ids_folder, index, side, is_noisy=is_noisy),
                len(self.tokenizer.list_tokens(side)),
                self.tokenizer.special_ids.eos,
            )
            for side in SIDES
        ]
        self._id_files += [file for side in sides for file in side.files]
        return sides

    def _open_clips(self, sources: Sentences) -> Sentences:
        """Return the clips whose checksums the sources spell, or in a run on text the sources."""
        if not self._clip_folders:
            return sources

        def get_clip(index: int) -> Clip:
            (ids,) = sources.take(np.array([index]))
            checksum = self.tokenizer.decode(ids.tolist(), side="source")
            return Clip(self._clip_folders[0] / checksum, checksum=checksum)

        return Clips(len(sources), get_clip, sources.checksum)

    def _encode_set(self, judging: JudgingSet) -> ParallelCorpus:
        sources, targets = list[list[int]](), list[list[int]]()
        parts, is_seen = [], np.zeros(judging.size, bool)
        for part in judging.parts:
            is_seen[[len(sources) + index for index in part.seen]] = True
            frame = self.tokenizer.get_source_frame(part.languages)
            sources += map(frame.wrap, self.tokenizer.encode(part.sources))
            tags = self.tokenizer.get_target_prefix(part.languages)
            targets += [tags + ids for ids in self.tokenizer.encode_targets(part.references)]
            parts.append(CorpusPart(judging.name, part.languages, len(part.sources), "text"))
        lines = [line for part in judging.parts for line in part.sources]
        if self._clip_folders:
            lines = [os.path.realpath(self._clip_folders[0] / checksum) for checksum in lines]
        text = RawText(lines, [line for part in judging.parts for line in part.references], is_seen)
        sides = self._open_clips(SentencesInMemory(sources)), SentencesInMemory(targets)
        return ParallelCorpus(judging.name, *sides, tuple(parts), judging.name, text)
