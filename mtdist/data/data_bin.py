"""A data-bin folder: its file names, its vocabularies and its splits."""

from dataclasses import dataclass
from pathlib import Path

from mtdist.config.common import DataBinConfig
from mtdist.data.indexed import IndexedSentences, Indices, index_path
from mtdist.errors import ConfigError, DataError
from mtdist.text.dictionary import Dictionary
from mtdist.text.subwords import SubwordModel
from mtdist.text.vocabulary import Vocabulary, VocabularyPair


def dictionary_path(folder: Path, language: str) -> Path:
    return folder / f"dict.{language}.txt"


def subwords_path(folder: Path, language: str) -> Path:
    return folder / f"spm.{language}.model"


def split_prefix(folder: Path, split: str, languages: str, language: str) -> Path:
    return folder / f"{split}.{languages}.{language}"


@dataclass(frozen=True)
class ParallelCorpus:
    name: str
    source: IndexedSentences
    target: IndexedSentences

    def __len__(self) -> int:
        return len(self.source)

    def take(self, pairs: Indices) -> tuple[list[Indices], list[Indices]]:
        """The sources and the targets of these pairs."""
        return [self.source[pair] for pair in pairs], [self.target[pair] for pair in pairs]

    @property
    def fingerprint(self) -> str:
        return f"{len(self)} pairs, checksum {self.source.checksum:08x}{self.target.checksum:08x}"


class DataBin:
    def __init__(
        self,
        config: DataBinConfig,
        default_languages: tuple[str, str] | None = None,
        shard: int = 0,
    ) -> None:
        """Languages that `config` leaves open are the default ones, or are read from file names."""
        self.folder = config.shards[shard]
        if not self.folder.is_dir():
            raise DataError(
                f"There is no data-bin folder at {self.folder}. "
                "Make it with 'mtdist preprocess', or copy it to this machine."
            )
        named = (config.source_lang, config.target_lang)
        source, target = self._languages(*(named if any(named) else default_languages or named))
        self.vocabularies = VocabularyPair(self._vocabulary(source), self._vocabulary(target))

    def has_split(self, name: str) -> bool:
        return self._stored_direction(name) is not None

    def split(self, name: str) -> ParallelCorpus:
        if not (direction := self._stored_direction(name)):
            present = sorted({path.name.split(".")[0] for path in self.folder.glob("*.idx")})
            raise DataError(
                f"{self.folder} has no '{name}' split for {self.vocabularies.languages}. "
                f"Its splits are: {', '.join(present) or 'none'}."
            )
        source, target = (
            IndexedSentences(
                split_prefix(self.folder, name, direction, side.language), len(side.dictionary)
            )
            for side in self.vocabularies
        )
        if not len(source):
            raise DataError(f"{source.prefix} has no sentences.")
        if len(source) != len(target):
            raise DataError(
                f"{source.prefix} has {len(source)} sentences, but {target.prefix} has "
                f"{len(target)}. Preprocess the split again."
            )
        return ParallelCorpus(name, source, target)

    def _stored_direction(self, split: str) -> str | None:
        """One data-bin serves both directions, whichever its files are named for."""
        source, target = (side.language for side in self.vocabularies)
        for direction in (f"{source}-{target}", f"{target}-{source}"):
            if index_path(split_prefix(self.folder, split, direction, source)).exists():
                return direction
        return None

    def _languages(self, source: str | None, target: str | None) -> tuple[str, str]:
        if source and target:
            return source, target
        # Codes may hold dashes (pt-BR), so pairs are matched against the dictionaries' names.
        codes = [path.name[len("dict.") : -len(".txt")] for path in self.folder.glob("dict.*.txt")]
        names = [path.name for path in self.folder.glob("*.idx")]
        stored = sorted(
            (a, b) for a in codes for b in codes if any(f".{a}-{b}.{a}." in name for name in names)
        )
        if not stored:
            raise DataError(
                f"{self.folder} is not a data-bin: it needs dict.LANG.txt for both languages and "
                "files such as train.en-de.en.idx. Make it with 'mtdist preprocess'."
            )
        candidates = {*stored, *((b, a) for a, b in stored)} if source or target else stored
        fitting = [(a, b) for a, b in candidates if source in (None, a) and target in (None, b)]
        if len(fitting) != 1:
            raise ConfigError(
                f"{self.folder} holds {', '.join(map('-'.join, stored))}. "
                "Choose the direction with --source-lang and --target-lang."
            )
        return fitting[0]

    def _vocabulary(self, language: str) -> Vocabulary:
        dictionary = Dictionary.load(dictionary_path(self.folder, language))
        path = subwords_path(self.folder, language)
        return Vocabulary(language, dictionary, SubwordModel.load(path) if path.exists() else None)
