"""This module turns one language's text into ids and back: Moses, subwords, and a dictionary."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mtdist.text.dictionary import FAIRSEQ_SPECIAL_IDS, UNK, Dictionary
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
from mtdist.text.tokenizer import MAX_UNKNOWN_SHARE, measure_unknown_share

SubwordModel = SentencePieceModel | BpeCodes
Segmenter = SentencePieceSegmenter | BpeSegmenter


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
