"""This module holds the tokenizer of native models, which has a pipeline for each side."""

import shlex
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.errors import DataError
from mtdist.text.dictionary import FAIRSEQ_SPECIAL_IDS, Dictionary
from mtdist.text.directions import list_language_tags
from mtdist.text.moses import MosesTokenizer
from mtdist.text.pipeline import TextPipeline
from mtdist.text.subwords.marks import SENTENCEPIECE
from mtdist.text.subwords.sentencepiece import SentencePieceModel, SentencePieceSegmenter
from mtdist.text.tokenizer import SIDES, LanguagePair, Side, SpecialIds, Tokenizer

_INPUT_UNIT_FILE = "input_unit"


@dataclass(frozen=True)
class NativeTokenizer(Tokenizer):
    """This tokenizer serves native models. It has a pipeline for each side.

    A model of several target languages reads a tag, such as <2de>, before each source sentence.
    """

    source: TextPipeline
    target: TextPipeline
    pairs: tuple[LanguagePair, ...] = ()
    """All directions, if there are several. The pipelines have the languages of one of them."""
    is_for_paragraphs: bool = False

    @property
    def sides(self) -> tuple[TextPipeline, TextPipeline]:
        return self.source, self.target

    @property
    def language_pairs(self) -> tuple[LanguagePair, ...]:
        return self.pairs or (LanguagePair(self.source.language, self.target.language),)

    @property
    def reads_paragraphs(self) -> bool:
        return self.is_for_paragraphs

    @property
    def special_ids(self) -> SpecialIds:
        return FAIRSEQ_SPECIAL_IDS

    @property
    def joins_subwords(self) -> bool:
        return self.target.subwords is not None

    def list_tokens(self, side: Side) -> Sequence[str]:
        return self._by_side[side].dictionary.symbols

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return self.source.encode(sentences)

    def get_source_prefix(self, languages: LanguagePair) -> list[int]:
        tags = list_language_tags(self.language_pairs)
        return self.source.dictionary.encode([tags[languages.target]])[:-1] if tags else []

    def is_raw_text(self, line: str) -> bool:
        reads_raw_text = self.source.sentencepiece or self.source.moses
        return bool(reads_raw_text and not self.source.is_segmented([line]))

    def is_whole_word(self, word: str) -> bool:
        subwords = self.source.segmenter
        return isinstance(subwords, SentencePieceSegmenter) and word in subwords.tags

    @property
    def has_subword_model(self) -> bool:
        return self.source.sentencepiece is not None

    def encode_targets(self, sentences: Sequence[str]) -> list[list[int]]:
        return self.target.encode(sentences)

    def decode(self, ids: Iterable[int], *, side: Side = "target", unknown: str = "<unk>") -> str:
        return self._by_side[side].decode(ids, unknown)

    def format_tokens(self, ids: Iterable[int], *, side: Side = "target") -> str:
        return self._by_side[side].format_tokens(ids)

    def map_sides(self, change: Callable[[TextPipeline], TextPipeline]) -> "NativeTokenizer":
        """Return a copy in which `change` has been applied to both pipelines."""
        return replace(self, source=change(self.source), target=change(self.target))

    def with_options(self, config: TokenizerConfig) -> "NativeTokenizer":
        mark = config.bpe if config.bpe in (None, SENTENCEPIECE) else f"{config.bpe_separator} "

        def configure(side: TextPipeline) -> TextPipeline:
            if moses := MosesTokenizer.from_flags(side.language, config):
                moses.require_installed()
            joining = replace(side, subword_mark=mark, remove_bpe=config.remove_bpe)
            return replace(joining, moses=moses, composes_accents=True)

        return self.map_sides(configure)

    def with_languages(self, language_pairs: Sequence[LanguagePair]) -> "NativeTokenizer":
        tags = list(list_language_tags(language_pairs).values())
        if (dictionary := self.source.dictionary.with_symbols(tags)) is None:
            missing = [tag for tag in tags if tag not in self.source.dictionary.symbols]
            raise DataError(
                f"Each target language needs a tag. The model lacks {', '.join(missing)}, and its "
                f"vocabulary has {len(self.source.dictionary.unused_fillers)} unused ids for them."
                "\nFine-tune on fewer new target languages, or train a new model on all of them."
            )
        source = replace(self.source, dictionary=dictionary, language_tags=frozenset(tags))
        target = self.target
        if self.has_shared_vocabulary:
            target = replace(target, dictionary=dictionary, language_tags=frozenset(tags))
        pairs = tuple(language_pairs) if len(language_pairs) > 1 else ()
        tokenizer = replace(self, source=source, target=target, pairs=pairs)
        return tokenizer.with_direction(language_pairs[0])

    def with_direction(self, languages: LanguagePair) -> "NativeTokenizer":
        source, target = map(TextPipeline.with_language, self.sides, languages)
        return replace(self, source=source, target=target)

    def with_paragraphs(self, reads_paragraphs: bool) -> "NativeTokenizer":
        return replace(self, is_for_paragraphs=reads_paragraphs)

    def with_new_symbols_of(self, data: Tokenizer) -> "NativeTokenizer":
        sides = (
            replace(ours, dictionary=theirs.dictionary)
            if theirs.dictionary.only_replaces_fillers_of(ours.dictionary)
            else ours
            for ours, theirs in self._pair_with(data)
        )
        source, target = sides
        return replace(self, source=source, target=target)

    def with_subword_models_of(self, data: Tokenizer) -> "NativeTokenizer":
        sides = (
            replace(ours, subwords=ours.subwords or theirs.subwords)
            for ours, theirs in self._pair_with(data)
        )
        source, target = sides
        return replace(self, source=source, target=target)

    def require_same_ids(self, data: Tokenizer, checkpoint: object) -> None:
        if set(self.language_pairs) != set(data.language_pairs):
            raise DataError(
                f"{checkpoint} translates {self.languages}, but the data is {data.languages}. "
                "Check --source-lang and --target-lang."
            )
        path = shlex.quote(str(checkpoint))
        remedy = f"Preprocess into a new --destdir with --srcdict {path} --tgtdict {path}"
        for ours, theirs in self._pair_with(data):
            mismatch = f"{checkpoint} and the data have different [{ours.language}]"
            if difference := ours.dictionary.find_difference(theirs.dictionary):
                if theirs.dictionary.only_replaces_fillers_of(ours.dictionary):
                    remedy = f"To learn new symbols, train with --finetune-from-model {path}"
                    remedy += " and a new --save-dir."
                raise DataError(f"{mismatch} dictionaries: {difference}.\n{remedy}")
            if (
                ours.subwords
                and theirs.subwords
                and ours.subwords.symbols != theirs.subwords.symbols
            ):
                raise DataError(f"{mismatch} sentencepiece models.\n{remedy}")

    def compute_fingerprints(self) -> dict[str, str]:
        fingerprints = {}
        for name, side in self._by_side.items():
            symbols, model = side.dictionary.symbols, side.sentencepiece
            checksum = zlib.crc32("\n".join(symbols).encode())
            fingerprints[f"{name} dictionary"] = f"{len(symbols)} types, checksum {checksum:08x}"
            fingerprints[f"{name} sentencepiece"] = (
                f"checksum {zlib.crc32(model.to_bytes()):08x}" if model else "none"
            )
        return fingerprints

    def to_files(self) -> dict[str, bytes]:
        files = {}
        for name, side in self._by_side.items():
            files[f"{name}.dictionary"] = side.dictionary.as_text().encode()
            if side.sentencepiece:
                files[f"{name}.sentencepiece"] = side.sentencepiece.to_bytes()
        if self.reads_paragraphs:
            files[_INPUT_UNIT_FILE] = b"paragraph"
        return files

    @property
    def _by_side(self) -> dict[Side, TextPipeline]:
        return {"source": self.source, "target": self.target}

    def _pair_with(self, other: Tokenizer) -> Iterable[tuple[TextPipeline, TextPipeline]]:
        return zip(self.sides, as_native(other).sides, strict=True)


def as_native(tokenizer: Tokenizer) -> NativeTokenizer:
    """Return `tokenizer` for code that needs its dictionaries, and refuse any other kind."""
    if not isinstance(tokenizer, NativeTokenizer):
        raise DataError(
            "A pretrained model has no fairseq dictionaries, so it works with no data-bin and no "
            "model that has them.\nGive it text: train, translate and evaluate take that."
        )
    return tokenizer


def parse_native_tokenizer(
    language_pairs: Sequence[LanguagePair], files: Mapping[str, bytes], origin: object
) -> NativeTokenizer:
    """Rebuild a tokenizer from the result of `NativeTokenizer.to_files`."""
    sides = []
    for name, language in zip(SIDES, language_pairs[0], strict=True):
        dictionary = Dictionary.parse(files[f"{name}.dictionary"].decode().split("\n"), str(origin))
        serialized = files.get(f"{name}.sentencepiece")
        subwords = None if serialized is None else SentencePieceModel(serialized)
        sides.append(TextPipeline(language, dictionary, subwords))
    tokenizer = NativeTokenizer(sides[0], sides[1]).with_languages(language_pairs)
    return tokenizer.with_paragraphs(files.get(_INPUT_UNIT_FILE) == b"paragraph")
