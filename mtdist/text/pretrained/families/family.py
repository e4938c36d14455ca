"""This module defines what differs between the families of pretrained models."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from mtdist.config.options import Values
from mtdist.errors import ConfigError
from mtdist.text.pretrained.language_codes import (
    UnknownLanguageError,
    find_code,
    is_same_language,
    name_language,
    name_variety,
)
from mtdist.text.pretrained.prompt import Prompt, PromptText
from mtdist.text.pretrained.vocabulary import Vocabulary
from mtdist.text.tokenizer import LanguagePair, Side, SpecialIds

Architecture = Literal["encoder-decoder", "decoder-only", "speech"]


class Prefixes(NamedTuple):
    """These tokens go before a source, and after the token that starts the decoder."""

    source: Sequence[str] = ()
    target: Sequence[str] = ()


@dataclass(frozen=True)
class Family:
    """A family turns a direction into the tags or the prompt that ask one model for it."""

    name: ClassVar[str]
    architecture: ClassVar[Architecture] = "encoder-decoder"
    # Blenderbot's class holds some of mtdist's own exports.
    model_types: ClassVar[tuple[str, ...]] = (
        *("marian", "m2m_100", "mbart", "bart", "t5", "mt5", "blenderbot"),
    )
    tokenizer_classes: ClassVar[tuple[str, ...]]
    learning_rate: ClassVar[float] = 5e-5
    """Adam's peak rate for fine-tuning all weights."""
    label_smoothing: ClassVar[float] = 0.1
    """The smoothing that the model was trained with. Any other would first have to be learned."""
    tag_pattern: ClassVar[str | None] = None
    """The pattern of a language's tag. Its one group is the language's code."""
    tagged_sides: ClassVar[tuple[Side, ...]] = ()
    """The sides whose language a tag names."""
    converter_keys: ClassVar[Values] = {}
    """What CTranslate2's converter needs in `config.json`, although newer files omit it."""

    vocabulary: Vocabulary
    stated: Sequence[LanguagePair]
    """The directions that the model's own files name. An empty code stands for any language."""
    trained: Sequence[LanguagePair]
    """The directions that the model is used for, such as those of its fine-tuning."""
    prompt: Prompt | None = None
    spoken_lang: str | None = None

    @classmethod
    def claims(cls, model_type: str, tokenizer_class: str, tokens: Iterable[str]) -> bool:
        """Return whether a model with this tokenizer is of this family."""
        return model_type in cls.model_types and tokenizer_class in cls.tokenizer_classes

    @classmethod
    def count_max_positions(cls, config: Values) -> tuple[int, int] | None:
        """Return the most tokens in a source and in a target, or None if there is no limit."""
        limit = config.get("max_position_embeddings")
        return (limit, limit) if limit else None

    @classmethod
    def find_special(cls, added: Iterable[str]) -> set[str]:
        """Return those of a tokenizer's added tokens that are special, but not marked so."""
        return set()

    @classmethod
    def choose_learning_rate(cls, config: Values) -> float:
        """Return the rate for the model that this `config.json` describes."""
        return cls.learning_rate

    @classmethod
    def choose_micro_batch(cls, config: Values) -> int:
        """Return the --max-tokens with which the family's usual models fit on a small card."""
        return 1024

    @classmethod
    def overflows_fp16(cls, config: Values) -> bool:
        """Return whether the model's activations pass the range of fp16."""
        return False

    @classmethod
    def find_tags(cls, tokens: Iterable[str]) -> dict[str, str]:
        """Return the language tags among `tokens`, by their codes."""
        matches = map(re.compile(cls.tag_pattern).fullmatch, tokens) if cls.tag_pattern else ()
        return {match[1]: match[0] for match in matches if match}

    @classmethod
    def read_directions(
        cls, config: Values, tokenizer_config: Values, tokens: Iterable[str]
    ) -> list[LanguagePair]:
        """Return the directions that a model's files name."""
        return []

    def make_prefixes(self, languages: LanguagePair) -> Prefixes:
        """Return the tokens that ask for a direction, or raise a ConfigError if there are none.

        Unless a family says otherwise, each side begins with its language's tag.
        """
        return Prefixes([self.find_tag(languages.source)], [self.find_tag(languages.target)])

    def render_prompt(self, languages: LanguagePair) -> PromptText | None:
        """Return the text around a source, if the model is asked by a prompt that can change."""
        return None

    def make_source_suffix(self, languages: LanguagePair) -> Sequence[str]:
        """Return the tokens that go after a source, before its end-of-sentence token."""
        return ()

    def split(self, text: str, side: Side) -> list[int]:
        """Return the ids of a source or a target, with nothing before or after them."""
        return self.vocabulary.split(text, side)

    def join(self, ids: Sequence[int], side: Side) -> str:
        """Return the sentence that ordinary tokens spell."""
        return self.vocabulary.join(ids, side)

    def list_banned_ids(self) -> list[int]:
        """Return the tokens that a search must not write."""
        return []

    def require_known(self, languages: LanguagePair) -> None:
        """Refuse to translate in a direction for which the model would write another language."""
        self.make_prefixes(languages)

    def require_trainable(self, languages: LanguagePair, added: Sequence[str]) -> None:
        """Refuse to train on a direction, unless the model knows it or its codes were `added`."""
        self.make_prefixes(languages)

    def spell_tag(self, code: str) -> str:
        """Return the tag for a language that the model lacks."""
        raise NotImplementedError

    def describe_direction(self, languages: LanguagePair, added: Sequence[str]) -> Values:
        """Return the entries of `tokenizer_config.json` that make a direction the default.

        `added` holds the tokens that the public model lacks, which a class may refuse as codes.
        """
        return {}

    def describe_search(
        self, languages: LanguagePair, ids: SpecialIds, max_target_positions: int
    ) -> Values:
        """Return the entries of `generation_config.json` for whole sentences in a direction.

        None removes an entry. The length includes the token that starts the decoder.
        """
        tags = self.make_prefixes(languages).target
        tag = self.vocabulary.ids["target"][tags[0]] if tags else None
        length = 1 + max_target_positions
        return {"max_length": length, "forced_eos_token_id": ids.eos, "forced_bos_token_id": tag}

    @cached_property
    def tags(self) -> dict[str, str]:
        """The model's language tags, by their codes."""
        return self.find_tags(self.vocabulary.special)

    def find_tag(self, code: str) -> str:
        """Return the tag of a language, however the user spells its code."""
        if (added := self.spell_tag(code)) in self.tags.values():
            return added
        return self.tags[find_code(code, self.tags)]

    def list_new_tags(self, added: Sequence[str]) -> list[str]:
        """Return the tags that the `added` languages need for the trained directions."""
        named = {getattr(pair, side) for pair in self.trained for side in self.tagged_sides}
        tags = [self.spell_tag(code) for code in added if code in named]
        if malformed := set(tags) - set(self.find_tags(tags).values()):
            raise ConfigError(
                f"--add-languages: {min(malformed)} cannot be a tag of {self.name}. "
                "Name the language by a code of two or three small letters."
            )
        return [tag for tag in tags if tag not in self.tags.values()]

    def _split_prompt(self, languages: LanguagePair) -> list[str]:
        """Return the tokens of T5's instruction to translate."""
        prompt = "translate {} to {}:".format(*self._name_languages(languages))
        return self._name_tokens(self.vocabulary.split(prompt, "source"))

    def _name_languages(self, languages: LanguagePair) -> tuple[str, str]:
        """Return the languages' English names, which tell the trained targets apart."""
        source, target = (name_language(code) or code for code in languages)
        if sum(name_language(code) == target for code in {t for _, t in self.trained}) > 1:
            target = name_variety(languages.target)
        return source, target

    def _name_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self.vocabulary.tokens["source"][index] for index in ids]


def require_among(languages: LanguagePair, known: Sequence[LanguagePair]) -> None:
    """Refuse a direction that is not `known`. If none is known, the user is trusted."""
    unknown = [
        [code for code, own in zip(languages, pair, strict=True) if not _fits(code, own)]
        for pair in known
    ]
    if known and all(unknown):
        names = ",".join(dict.fromkeys(f"{s or '*'}-{t or '*'}" for s, t in known))
        codes = min(unknown, key=len)
        raise UnknownLanguageError(
            ",".join(codes), f"The model translates {names}, not {languages}."
        )


def _fits(code: str, own: str) -> bool:
    return not own or is_same_language(code, own)
