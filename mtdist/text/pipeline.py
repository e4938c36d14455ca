"""This module holds the tokenizer of native models: Moses, then subwords, then a dictionary."""

import shlex
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.errors import DataError
from mtdist.text.dictionary import FAIRSEQ_SPECIAL_IDS, UNK, Dictionary
from mtdist.text.directions import list_language_tags
from mtdist.text.moses import MosesTokenizer
from mtdist.text.subwords.bpe import BpeCodes, BpeSegmenter
from mtdist.text.subwords.marks import (
    SENTENCEPIECE,
    WORD_START,
    SubwordScheme,
    detect_subwords,
    remove_marks,
)
from mtdist.text.subwords.sentencepiece import SentencePieceModel, SentencePieceSegmenter
from mtdist.text.tokenizer import (
    MAX_UNKNOWN_SHARE,
    SIDES,
    LanguagePair,
    Side,
    SpecialIds,
    Tokenizer,
    measure_unknown_share,
)

SubwordModel = SentencePieceModel | BpeCodes
Segmenter = SentencePieceSegmenter | BpeSegmenter

_INPUT_UNIT_FILE = "input_unit"


@dataclass(frozen=True)
class TextPipeline:
    """A pipeline turns one language's text into ids: Moses, then subwords, then the dictionary.

    A checkpoint stores the dictionary and a sentencepiece model. Flags supply the other fields.
    """

    language: str
    dictionary: Dictionary
    subwords: SubwordModel | None = None
    """The model that splits words into subwords. Without one, text is split at spaces."""
    moses: MosesTokenizer | None = None
    composes_accents: bool = False
    """Whether NFC may be applied to the text. A sentencepiece model has its own rules instead."""
    subword_mark: str | None = None
    """The mark by which `decode` joins subwords, in place of the subword model's own."""
    remove_bpe: str | None = None
    """The mark by which `format_tokens` joins subwords, and `decode` if it knows no other."""
    language_tags: frozenset[str] = frozenset()
    """The symbols that choose a target language. Text that spells one never gets its id."""

    @property
    def sentencepiece(self) -> SentencePieceModel | None:
        """The subword model, if it is sentencepiece's."""
        return self.subwords if isinstance(self.subwords, SentencePieceModel) else None

    @cached_property
    def segmenter(self) -> Segmenter | None:
        """The subword model, combined with the dictionary's tags and spellings."""
        symbols = (s for s in self.dictionary.text_symbols if s not in self.language_tags)
        return self.subwords.build_segmenter(symbols) if self.subwords else None

    @cached_property
    def dictionary_scheme(self) -> SubwordScheme | None:
        """The kind of subwords that the dictionary holds, or None for whole words."""
        return detect_subwords(self.dictionary.symbols)

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return the ids of each sentence, with the end-of-sentence id last."""
        if self.composes_accents and not self.sentencepiece:
            return [self._encode_best_spelling(sentence) for sentence in sentences]
        return self._encode_as_spelled(sentences)

    def decode(self, ids: Iterable[int], unknown: str = "<unk>") -> str:
        """Return a sentence as text, by undoing each step that this pipeline knows."""
        own_mark = self.subwords.mark if self.subwords else None
        text = self._join(ids, self.subword_mark or own_mark or self.remove_bpe, unknown)
        return self.moses.join(text) if self.moses else text

    def format_tokens(self, ids: Iterable[int]) -> str:
        """Return a sentence's tokens with spaces between them, unless `remove_bpe` joins them."""
        return self._join(ids, self.remove_bpe)

    def with_language(self, language: str) -> "TextPipeline":
        """Return a copy for another language that has the same tokens."""
        if language == self.language:
            return self
        moses = self.moses and replace(self.moses, language=language)
        return replace(self, language=language, moses=moses)

    def is_segmented(self, sentences: Sequence[str]) -> bool:
        """Return whether the sentences are in this pipeline's subwords, with no raw text."""
        if self.sentencepiece and self.segmenter:
            return all(map(self.segmenter.is_segmented, filter(None, sentences)))
        # In BPE, a sentence of common words has no marks, but the dictionary knows its words.
        unmarked = (s.split() for s in sentences if not detect_subwords([s]))
        share = measure_unknown_share(map(self.dictionary.encode, unmarked), FAIRSEQ_SPECIAL_IDS)
        return bool(detect_subwords(sentences)) and share <= MAX_UNKNOWN_SHARE

    def may_need_other_subwords(self, sample: Sequence[str], unknown_share: float) -> bool:
        """Return whether to try another subword model on a text, of which `sample` is a part.

        A large dictionary of subwords holds many whole words too. So if this pipeline has no
        subword model, one unknown token in raw text is reason enough.
        """
        if unknown_share > MAX_UNKNOWN_SHARE:
            return True
        if not unknown_share or self.subwords or not self.dictionary_scheme:
            return False
        return all(detect_subwords([sentence]) != self.dictionary_scheme for sentence in sample)

    def _encode_as_spelled(self, sentences: Sequence[str]) -> list[list[int]]:
        if self.moses:
            sentences = [self.moses.split(sentence) for sentence in sentences]
        segmented = self.segmenter.split(sentences) if self.segmenter else map(str.split, sentences)
        if self.language_tags:
            segmented = map(self._spell_out_language_tags, segmented)
        return [self.dictionary.encode(tokens) for tokens in segmented]

    def _spell_out_language_tags(self, tokens: list[str]) -> list[str]:
        tags = self.language_tags
        if tags.isdisjoint(tokens):
            return tokens
        return [part for token in tokens for part in (token if token in tags else [token])]

    def _encode_best_spelling(self, sentence: str) -> list[int]:
        """Compose the sentence's accents if that gives fewer unknowns, or else fewer tokens."""
        composed = sentence if WORD_START in sentence else unicodedata.normalize("NFC", sentence)
        encoded = self._encode_as_spelled(list(dict.fromkeys([sentence, composed])))
        return min(encoded, key=lambda ids: (ids.count(UNK), len(ids)))

    def _join(self, ids: Iterable[int], mark: str | None, unknown: str = "<unk>") -> str:
        tokens = self.dictionary.decode(ids, unknown)
        if mark == SENTENCEPIECE and self.sentencepiece:
            assert isinstance(self.segmenter, SentencePieceSegmenter)
            return self.segmenter.join(tokens)
        return remove_marks(" ".join(tokens), mark) if mark else " ".join(tokens)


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
        raise DataError(f"The {tokenizer.languages} tokenizer has no fairseq dictionaries.")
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
