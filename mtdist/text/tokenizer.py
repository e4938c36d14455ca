"""This module defines the interface through which all other code turns text into ids and back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from mtdist.config.sections.prompt import PromptConfig
from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.errors import ConfigError

Side = Literal["source", "target"]
SIDES: tuple[Side, Side] = ("source", "target")

AUDIO = "audio"
"""This code stands in place of the source's language if the sources are clips of speech."""

MAX_UNKNOWN_SHARE = 0.2
"""Text with a larger share of unknown tokens probably does not suit the tokenizer."""
MIN_TOKENS_TO_JUDGE = 10
"""In a shorter text, a large share of unknown tokens may be chance."""


class LanguagePair(NamedTuple):
    """Two language codes name a direction of translation."""

    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source}-{self.target}"

    @property
    def is_speech(self) -> bool:
        return self.source == AUDIO


class SourceFrame(NamedTuple):
    """These ids go before a source, and between it and its end-of-sentence id."""

    prefix: list[int]
    suffix: list[int]

    @property
    def size(self) -> int:
        return len(self.prefix) + len(self.suffix)

    def wrap(self, ids: list[int]) -> list[int]:
        """Return a source from `Tokenizer.encode` as the model reads it."""
        return self.prefix + ids[:-1] + self.suffix + ids[-1:]


class SpecialIds(NamedTuple):
    """The special tokens have these ids, on both the source and the target side."""

    bos: int
    pad: int
    eos: int
    unk: int


class Tokenizer(ABC):
    """A tokenizer maps sentences to a model's ids and back, and knows the model's languages.

    A tokenizer never changes: each `with_...` method returns a copy.
    """

    @property
    @abstractmethod
    def language_pairs(self) -> tuple[LanguagePair, ...]:
        """The directions in which the model translates."""

    @property
    @abstractmethod
    def reads_paragraphs(self) -> bool:
        """Whether the model was trained on lines of several sentences, and so gets whole lines."""

    @property
    def reads_speech(self) -> bool:
        """Whether the model's sources are clips, and not text."""
        return False

    @property
    @abstractmethod
    def special_ids(self) -> SpecialIds:
        """The ids that begin, pad and end a sentence, and the id of an unknown token."""

    @property
    @abstractmethod
    def joins_subwords(self) -> bool:
        """Whether `decode` returns whole words without a flag that says how to join subwords."""

    @abstractmethod
    def list_tokens(self, side: Side) -> Sequence[str]:
        """Return the tokens of one side's vocabulary, in the order of their ids."""

    @abstractmethod
    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return the ids of source sentences. Each list ends with the end-of-sentence id."""

    def get_source_prefix(self, languages: LanguagePair) -> list[int]:
        """Return the ids that go before a source from `encode`, to ask for this direction."""
        return []

    def get_source_frame(self, languages: LanguagePair) -> SourceFrame:
        """Return all ids that go around a source. Only a prompt goes on after the source."""
        return SourceFrame(self.get_source_prefix(languages), [])

    def get_target_prefix(self, languages: LanguagePair) -> list[int]:
        """Return the ids that go before a target. A search is given them, and does not choose."""
        return []

    def is_raw_text(self, line: str) -> bool:
        """Return whether a line is as people write, and not in words or subwords already."""
        return True

    def is_whole_word(self, word: str) -> bool:
        """Return whether the subword model was told never to split this word."""
        return False

    @property
    def has_subword_model(self) -> bool:
        """Whether the tokenizer splits words by a model of its own, which knows their cases."""
        return True

    @abstractmethod
    def encode_targets(self, sentences: Sequence[str]) -> list[list[int]]:
        """Return the ids of target sentences. Each list ends with the end-of-sentence id."""

    @abstractmethod
    def decode(self, ids: Iterable[int], *, side: Side = "target", unknown: str = "<unk>") -> str:
        """Return a sentence as text, with the word `unknown` for each unknown token."""

    @abstractmethod
    def format_tokens(self, ids: Iterable[int], *, side: Side = "target") -> str:
        """Return a sentence's tokens with spaces between them, unless --remove-bpe joins them."""

    @abstractmethod
    def with_options(self, config: TokenizerConfig) -> "Tokenizer":
        """Return a copy that applies --tokenizer, and joins subwords by --bpe or --remove-bpe.

        No file is read. `InputEncoder` loads the files with which --bpe splits source text.
        """

    def with_prompt(self, config: PromptConfig) -> "Tokenizer":
        """Return a copy that applies --prompt and --spoken-lang, or refuse them."""
        if config.prompt:
            raise ConfigError("--prompt is for a decoder-only model, such as Llama. Drop it.")
        if config.spoken_lang:
            raise ConfigError("--spoken-lang is for a speech model, such as Whisper. Drop it.")
        return self

    @abstractmethod
    def with_languages(self, language_pairs: Sequence[LanguagePair]) -> "Tokenizer":
        """Return a copy for other directions. Tags that they need take ids that are unused."""

    def with_direction(self, languages: LanguagePair) -> "Tokenizer":
        """Return a copy that follows the rules of one direction's languages, such as Moses's."""
        return self

    @abstractmethod
    def with_paragraphs(self, reads_paragraphs: bool) -> "Tokenizer":
        """Return a copy with this value of `reads_paragraphs`."""

    def with_new_symbols_of(self, data: "Tokenizer") -> "Tokenizer":
        """Return a copy with the tokens that `data` adds at ids which the model has never seen."""
        return self

    def with_subword_models_of(self, data: "Tokenizer") -> "Tokenizer":
        """Return a copy that takes from `data` each subword model that this tokenizer lacks."""
        return self

    @abstractmethod
    def require_same_ids(self, data: "Tokenizer", checkpoint: object) -> None:
        """Raise a DataError unless `data` gives the ids of this tokenizer, from `checkpoint`."""

    @abstractmethod
    def compute_fingerprints(self) -> dict[str, str]:
        """Return a short checksum for each component by name, so that nodes can compare them."""

    @abstractmethod
    def to_files(self) -> dict[str, bytes]:
        """Return the contents of the files that a checkpoint stores, by name."""

    @staticmethod
    def from_files(
        language_pairs: Sequence[LanguagePair], files: Mapping[str, bytes], origin: object
    ) -> "Tokenizer":
        """Rebuild a tokenizer from the result of `to_files`. Errors name `origin`."""
        # Both of these import this module.
        from mtdist.text.native_tokenizer import parse_native_tokenizer
        from mtdist.text.pretrained.tokenizer import DESCRIPTION_FILE, parse_pretrained_tokenizer

        parse = parse_pretrained_tokenizer if DESCRIPTION_FILE in files else parse_native_tokenizer
        return parse(language_pairs, files, origin)

    def list_directions(
        self, source_lang: str | None, target_lang: str | None
    ) -> list[LanguagePair]:
        """Return the model's directions that have these languages. None stands for any."""
        return [
            pair
            for pair in self.language_pairs
            if source_lang in (None, pair.source) and target_lang in (None, pair.target)
        ]

    def choose_direction(self, source_lang: str | None, target_lang: str | None) -> LanguagePair:
        """Return the direction that the user asks for, and refuse to guess its target.

        A model is never told its source's language, so the first that fits stands for any other.
        """
        if not (directions := self.list_directions(source_lang, target_lang)):
            raise ConfigError(
                f"The model translates {self.languages}, not {source_lang or '*'}-"
                f"{target_lang or '*'}. Check --source-lang and --target-lang."
            )
        *others, last = dict.fromkeys(pair.target for pair in directions)
        if others:
            raise ConfigError(
                f"The model translates into {', '.join(others)} and {last}. Choose one with "
                "--target-lang (-t), or with target_lang in Python."
            )
        return directions[0]

    @property
    def languages(self) -> str:
        """The language pairs as messages print them, such as "en-de"."""
        return ",".join(map(str, self.language_pairs))

    @property
    def source_size(self) -> int:
        """The number of source ids, which is the number of rows in the source embeddings."""
        return len(self.list_tokens("source"))

    @property
    def target_size(self) -> int:
        """The number of target ids, which is the number of rows in the output layer."""
        return len(self.list_tokens("target"))

    @property
    def has_shared_vocabulary(self) -> bool:
        """Whether each id stands for the same token on both sides."""
        return self.list_tokens("source") == self.list_tokens("target")


def measure_unknown_share(encoded: Iterable[Sequence[int]], special_ids: SpecialIds) -> float:
    """Return the share of the sentences' tokens that are unknown. Sentence ends do not count."""
    ids = [token for sentence in encoded for token in sentence if token != special_ids.eos]
    return ids.count(special_ids.unk) / max(1, len(ids))
