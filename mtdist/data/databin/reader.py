"""This module opens a data-bin: a folder of dictionaries and splits in fairseq's binary format."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from mtdist.config.sections.data import DataBinConfig
from mtdist.data.corpus import ConcatenatedSentences, CorpusPart, ParallelCorpus
from mtdist.data.databin.indexed import IndexedSentences
from mtdist.data.databin.split_files import SplitFiles, format_pair, list_stored_names
from mtdist.errors import ConfigError, DataError
from mtdist.text.dictionary import Dictionary
from mtdist.text.native_tokenizer import NativeTokenizer, as_native
from mtdist.text.pipeline import TextPipeline
from mtdist.text.subwords.sentencepiece import SentencePieceModel
from mtdist.text.tokenizer import LanguagePair, Tokenizer

logger = logging.getLogger(__name__)


def locate_dictionary(folder: Path, language: str | None) -> Path:
    """Return the path that a language's dictionary has in a data-bin."""
    return folder / (f"dict.{language}.txt" if language else "dict.txt")


def locate_sentencepiece(folder: Path, language: str | None) -> Path:
    """Return the path that a language's sentencepiece model has in a data-bin."""
    return folder / (f"spm.{language}.model" if language else "spm.model")


class DataBin:
    """This class opens one data-bin folder for one direction of translation.

    Languages that `config` leaves open are those of `model_tokenizer`, or are read from the file
    names. `model_tokenizer` also supplies the target dictionary if the folder has only source text.
    With several shards, the dictionaries are always the first shard's.
    """

    def __init__(
        self, config: DataBinConfig, model_tokenizer: Tokenizer | None = None, shard: int = 0
    ) -> None:
        self.folder, self._first_shard = config.shards[shard], config.shards[0]
        for folder in (self.folder, self._first_shard):
            if not folder.is_dir():
                raise DataError(
                    f"There is no data-bin folder at {folder}. "
                    "Make it with 'mtdist preprocess', or copy it to this machine."
                )
        model = as_native(model_tokenizer) if model_tokenizer else None
        source, target = self._choose_languages(config, model.language_pairs[0] if model else None)
        self._splits = SplitFiles(self.folder, source, target)
        self._target_dictionary = locate_dictionary(self._first_shard, target)
        self.tokenizer_files: list[Path] = []
        self.split_files: list[Path] = []
        """The files of the splits that have been opened."""
        source_pipeline = self._load_pipeline(source, may_be_nameless=True)
        if model and model.target.language == target and not self._target_dictionary.exists():
            self.tokenizer = NativeTokenizer(source_pipeline, model.target)
        else:
            self.tokenizer = NativeTokenizer(source_pipeline, self._load_pipeline(target))

    @property
    def is_from_raw_text(self) -> bool:
        """Whether the folder has the sentencepiece model that split its source text."""
        return self.tokenizer.source.subwords is not None

    def match_text_form(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return a model's tokenizer, set to decode into the form of text that preprocess read.

        That is raw text if the folder has a sentencepiece model, and subwords otherwise.
        """
        if self.is_from_raw_text:
            return tokenizer
        return as_native(tokenizer).map_sides(lambda side: replace(side, subwords=None))

    def open_sides(self, name: str) -> tuple[IndexedSentences, IndexedSentences | None]:
        """Return the source sentences of a split, and its target sentences if it has them."""
        source_prefix, target_prefix = self._splits.find_prefixes(name)
        source = self._open(source_prefix, self.tokenizer.source)
        if not len(source):
            raise DataError(f"{source.prefix} has no sentences.")
        if not target_prefix:
            return source, None
        if not self._target_dictionary.exists():
            raise DataError(f"{target_prefix} cannot be read without {self._target_dictionary}.")
        target = self._open(target_prefix, self.tokenizer.target)
        if len(source) != len(target):
            raise DataError(
                f"{source.prefix} has {len(source)} sentences, but {target.prefix} has "
                f"{len(target)}. Preprocess the split again."
            )
        return source, target

    def open_split(self, name: str) -> ParallelCorpus:
        """Open the split `name`, which must have both languages."""
        source, target = self._open_both_sides(name)
        return ParallelCorpus(
            name, source, target, (self._describe_part(name, source),), str(source.prefix)
        )

    def open_training_corpus(self, name: str, upsample_primary: int = 1) -> ParallelCorpus:
        """Join the split `name`, repeated `upsample_primary` times, with `name1`, `name2`, etc."""
        names = self._splits.list_parts(name)
        if len(names) == 1:
            if upsample_primary != 1:  # fairseq does not repeat a lone part either
                logger.warning(
                    f"--upsample-primary has no effect: {self.folder} has no '{name}1' split."
                )
            return self.open_split(name)
        parts = [self._open_both_sides(part) for part in names]
        sources, targets = zip(*[parts[0]] * upsample_primary, *parts[1:], strict=True)
        described = tuple(map(self._describe_part, names, (source for source, _ in parts)))
        sides = ConcatenatedSentences(sources), ConcatenatedSentences(targets)
        return ParallelCorpus(name, *sides, described, str(sources[0].prefix))

    def _describe_part(self, name: str, source: IndexedSentences) -> CorpusPart:
        return CorpusPart(name, self.tokenizer.language_pairs[0], len(source), str(self.folder))

    def _open_both_sides(self, name: str) -> tuple[IndexedSentences, IndexedSentences]:
        source, target = self.open_sides(name)
        if target is None:
            raise DataError(
                f"{source.prefix} has no [{self.tokenizer.target.language}] side. Copy or link "
                "both languages, or preprocess the split without --only-source."
            )
        return source, target

    def _open(self, prefix: Path, pipeline: TextPipeline) -> IndexedSentences:
        """Open one side of a split, unless it was made with a dictionary that gives other ids.

        The files do not name their dictionary, but it may lie beside a shard or a link's target.
        """
        resolved = prefix.with_name(prefix.name + ".bin").resolve()
        is_named_alike = resolved.stem.endswith(f".{pipeline.language}")  # a code may hold dots
        language = pipeline.language if is_named_alike else Path(resolved.stem).suffix[1:]
        made_with = locate_dictionary(resolved.parent, language)
        read_with = locate_dictionary(self._first_shard, pipeline.language)
        differs = made_with.exists() and read_with.exists() and not made_with.samefile(read_with)
        if differs and (conflict := Dictionary.load(made_with).find_conflict(pipeline.dictionary)):
            raise DataError(
                f"{prefix} was made with {made_with}, but would be read with {read_with}: "
                f"{conflict}.\nPreprocess its text with the second as --srcdict or --tgtdict."
            )
        sentences = IndexedSentences(prefix, len(pipeline.dictionary))
        self.split_files += [file for file in sentences.files if file not in self.split_files]
        return sentences

    def _choose_languages(
        self, config: DataBinConfig, default: LanguagePair | None
    ) -> tuple[str, str]:
        source, target = config.source_lang, config.target_lang
        if source and target:
            return source, target
        if default and source in (None, default.source) and target in (None, default.target):
            return default
        # Codes may hold dashes (pt-BR), so pairs are matched against the dictionaries' names.
        matches = (
            re.fullmatch(r"dict\.(.+)\.txt", path.name) for path in self._first_shard.iterdir()
        )
        codes = [match[1] for match in matches if match]
        names = list_stored_names(self._first_shard)
        stored = sorted(
            (a, b)
            for a in codes
            for b in codes
            if any(f".{format_pair(a, b)}." in n for n in names)
        )
        if not stored:
            raise DataError(
                f"{self._first_shard} is not a data-bin: it needs dict.LANG.txt for both "
                "languages and files such as train.en-de.en.idx. Make it with 'mtdist preprocess'."
            )
        candidates = {*stored, *((b, a) for a, b in stored)} if source or target else stored
        fitting = [(a, b) for a, b in candidates if source in (None, a) and target in (None, b)]
        if len(fitting) > 1:  # a back-translated part may be named for the other direction
            fitting = [
                p for p in fitting if any(n.startswith(f"train.{format_pair(*p)}.") for n in names)
            ]
        if len(fitting) != 1:
            raise ConfigError(
                f"{self._first_shard} holds {', '.join(map('-'.join, stored))}. "
                "Choose the direction with --source-lang and --target-lang."
            )
        return fitting[0]

    def _load_pipeline(self, language: str, may_be_nameless: bool = False) -> TextPipeline:
        """Load a language's files. If they `may_be_nameless`, a plain `dict.txt` will do."""
        folder, names = self._first_shard, (language, None) if may_be_nameless else (language,)
        name = next((each for each in names if locate_dictionary(folder, each).exists()), language)
        dictionary, subwords = locate_dictionary(folder, name), locate_sentencepiece(folder, name)
        model = SentencePieceModel.load(subwords) if subwords.exists() else None
        self.tokenizer_files += [dictionary, subwords] if model else [dictionary]
        return TextPipeline(language, Dictionary.load(dictionary), model)
