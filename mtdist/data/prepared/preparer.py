"""This module takes a run's corpora through the cache, from files to ids and a manifest."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import flatten
from mtdist.config.sections.corpora import CorporaConfig, CorpusEntry
from mtdist.data.cache import Cache
from mtdist.data.cleaning.alignment import require_aligned, require_unswapped
from mtdist.data.cleaning.spool import spool_corpus
from mtdist.data.prepared.clip_store import ClipStore
from mtdist.data.prepared.held_out import Split, hold_out
from mtdist.data.prepared.judging import build_judging_set, make_names_unique, read_judging_rows
from mtdist.data.prepared.manifest import JudgingSet, Manifest, TrainingPart
from mtdist.data.prepared.survey import TrainingText
from mtdist.data.prepared.token_ids import TokenIds, write_token_ids
from mtdist.data.prepared.vocabulary import build_tokenizer, learn_subwords
from mtdist.data.readers.corpus import Row, TextCorpus
from mtdist.data.readers.opening import open_corpus
from mtdist.errors import ConfigError, DataError
from mtdist.text.raw.placeholders import PLACEHOLDERS
from mtdist.text.subwords.sentencepiece import SentencePieceModel
from mtdist.text.tokenizer import LanguagePair, Tokenizer

logger = logging.getLogger(__name__)

_HELD_OUT_NAME, _MODEL_FILE = "valid", "spm.model"

_Rows = list[tuple[LanguagePair, list[Row]]]


class PreparedData(NamedTuple):
    """This tuple holds what `PreparedDataset` will read."""

    ids: TokenIds
    manifest: Manifest
    folders: tuple[Path, ...]


class Preparer:
    """A preparer opens and surveys a run's corpora. `scratch` holds its temporary files.

    With `judges_any_direction`, validation and test sets may have directions that are not trained.
    """

    def __init__(
        self, config: TrainConfig, scratch: ExitStack, *, judges_any_direction: bool = False
    ) -> None:
        self._judges_any_direction = judges_any_direction
        self._config, self._cache = config, Cache(config.text.cache.folder)
        self._cache.prune()
        text, self._clips = config.text, ClipStore(self._cache)
        opened = [
            (entry, self._open(entry, list_wanted_pairs(config, entry))) for entry in config.corpora
        ]
        corpora = [corpus for _, found in opened for corpus in found]
        self._parts = [
            TrainingPart(corpus.name, corpus.languages, entry.weight)
            for entry, found in opened
            for corpus in found
        ]
        held = dict.fromkeys(corpus.languages for corpus in corpora)
        if missing := [pair for pair in text.lang_pairs or () if pair not in map(str, held)]:
            raise DataError(f"--lang-pairs names {missing[0]}, but no training corpus holds it.")
        self.language_pairs = sorted(held)
        # A fault in these small files should not wait for the training text.
        self._judging_parts: list[tuple[TextCorpus, list[Row]]] = []
        self.valid_files = [self._read_judging_file(entry) for entry in text.valid_file or ()]
        self.test_files = [self._read_judging_file(entry) for entry in text.test_file or ()]
        self.clip_folders = self._clips.link()
        self.text = TrainingText(corpora, text, self._cache, scratch)
        known = [(c, s.profile) for c, s in zip(corpora, self.text.survey.corpora, strict=True)]
        for corpus, rows in () if text.no_alignment_check else self._judging_parts:
            require_unswapped(corpus, rows, known)

    @property
    def judged_directions(self) -> set[LanguagePair]:
        """The directions of the validation and test files."""
        return {corpus.languages for corpus, _ in self._judging_parts}

    def prepare(self, options: CorporaConfig, tokenizer: Tokenizer | None) -> PreparedData:
        """Hold out pairs and tokenize the others. Without a `tokenizer`, a new one is made."""
        text, valid_size = self.text, options.valid_size or 0
        splits = cache(lambda: hold_out(text.cleaned, valid_size))
        if tokenizer is None:
            model = self._get_subword_model(options, splits)
            tokenizer = build_tokenizer(model, self.language_pairs)
        if text.survey.has_paragraphs:
            tokenizer = tokenizer.with_paragraphs(True)
        files = {name: _hash(content) for name, content in tokenizer.to_files().items()}

        with_noise = options.noise_share > 0

        def write_ids(folder: Path) -> None:
            corpora = [corpus.pairs for corpus in text.cleaned]
            write_token_ids(folder, corpora, splits(), tokenizer, with_noise=with_noise)

        ids = TokenIds(self._cache.get("ids", [text.key, valid_size, files, with_noise], write_ids))
        valid, test = self._build_judging_sets(ids)
        directions = list(tokenizer.language_pairs)  # a model may have more than this text
        manifest = Manifest(directions, self._parts, valid, test)
        key = [_hash(manifest.to_json()), files]
        folder = self._cache.get("run", key, lambda folder: manifest.write(folder, tokenizer))
        return PreparedData(ids, manifest, (ids.folder, folder, *self.clip_folders))

    def _open(self, entry: CorpusEntry, wanted: list[LanguagePair]) -> list[TextCorpus]:
        return [*map(self._clips.check, open_corpus(entry, wanted, self._config.text.format))]

    def _get_subword_model(
        self, options: CorporaConfig, splits: Callable[[], list[Split]]
    ) -> SentencePieceModel:
        config, text = options.subwords, self.text
        if config.spm_model:
            if len(set(config.spm_model)) > 1:
                raise ConfigError("Training from text takes one --spm-model for all languages.")
            return SentencePieceModel.load(config.spm_model[0])

        symbols = PLACEHOLDERS if options.noise_share else ()

        def write_model(folder: Path) -> None:
            chosen = [(c.pairs, s.training) for c, s in zip(text.cleaned, splits(), strict=True)]
            logger.info(f"learning {config.spm_vocab_size:,} subwords")
            (folder / _MODEL_FILE).write_bytes(learn_subwords(chosen, config, symbols).to_bytes())

        key = [text.key, options.valid_size, flatten(config), symbols]
        return SentencePieceModel.load(self._cache.get("subwords", key, write_model) / _MODEL_FILE)

    def _read_judging_file(self, entry: CorpusEntry) -> tuple[str, _Rows]:
        """Return the name of a validation or test set, and its pairs for each direction."""
        corpora, parts = self._open(entry, self.language_pairs), []
        for corpus in corpora:
            if not (corpus.languages in self.language_pairs or self._judges_any_direction):
                raise DataError(f"{entry.path} is {corpus.languages}, which is not trained.")
            with self._cache.make_scratch_folder() as folder:
                spooled = spool_corpus(corpus, folder / "pairs")
                parts.append((corpus.languages, rows := read_judging_rows(spooled)))
                self._judging_parts.append((corpus, rows))
                if not self._config.text.no_alignment_check:
                    require_aligned(spooled)
        return corpora[0].name, parts

    def _build_judging_sets(self, ids: TokenIds) -> tuple[list[JudgingSet], list[JudgingSet]]:
        hashes = ids.map_sentence_hashes()
        valid, test = (
            [build_judging_set(name, parts, hashes) for name, parts in files]
            for files in (self.valid_files, self.test_files)
        )
        held_out = zip((part.languages for part in self._parts), ids.read_held_out(), strict=True)
        if (own := build_judging_set(_HELD_OUT_NAME, held_out, hashes)).size:
            valid.insert(len(valid) if valid and valid[0].can_judge else 0, own)
        named = make_names_unique([*valid, *test])
        return named[: len(valid)], named[len(valid) :]


def list_wanted_pairs(config: TrainConfig, entry: CorpusEntry) -> list[LanguagePair]:
    """Return the directions to look for in a training corpus."""
    if listed := config.text.lang_pairs:
        return [LanguagePair(*pair.split("-")) for pair in dict.fromkeys(listed)]
    source = entry.source or config.inputs.source_lang
    target = entry.target or config.inputs.target_lang
    if not (source and target):
        raise ConfigError(f"Name the languages of {entry.path}, with -s and -t or --lang-pairs.")
    return [LanguagePair(source, target)]


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
