"""This module holds the tokenizer of pretrained models."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import ConfigDict, TypeAdapter, ValidationError

from mtdist.config.options import find_non_defaults, to_flag
from mtdist.config.sections.prompt import PromptConfig
from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.errors import ConfigError, DataError
from mtdist.text.pretrained.families import FAMILIES
from mtdist.text.pretrained.families.family import Family
from mtdist.text.pretrained.json_vocabulary import TOKENIZER_FILE, JsonVocabulary
from mtdist.text.pretrained.prompt import Prompt
from mtdist.text.pretrained.spm_vocabulary import SpmVocabulary
from mtdist.text.pretrained.vocabulary import Vocabulary
from mtdist.text.tokenizer import (
    AUDIO,
    SIDES,
    LanguagePair,
    Side,
    SourceFrame,
    SpecialIds,
    Tokenizer,
)

DESCRIPTION_FILE = "description.json"
SPEECH_NEEDS_WHISPER = f"-s {AUDIO} needs a speech model, such as openai/whisper-small."

_FAMILIES_BY_NAME = {family.name: family for family in FAMILIES}


@dataclass(frozen=True)
class Description:
    """A description holds what transformers' classes know about a tokenizer, but its files omit."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    family: str
    rows: tuple[int, int]
    """The rows of the model's source and target embeddings, which may exceed the tokens."""
    roles: tuple[str, str, str, str]
    """The tokens whose ids are the `SpecialIds`."""
    special: tuple[str, ...]
    """The tokens that no text can spell, language tags included."""
    stated_directions: tuple[LanguagePair, ...]
    added: tuple[str, ...] = ()
    """The tokens that fine-tuning has added to those of the public model."""
    reads_paragraphs: bool = False
    prompt: Prompt | None = None
    """What a decoder-only model is asked with."""
    spoken_lang: str | None = None
    """The language of the clips, if a speech model was told it."""


@dataclass(frozen=True)
class PretrainedTokenizer(Tokenizer):
    """This tokenizer gives the ids of a public model. Its family supplies the tags and prompts.

    `pairs` are the directions that are offered first. A multilingual model takes others too.
    """

    description: Description
    vocabulary: Vocabulary
    pairs: tuple[LanguagePair, ...]

    @cached_property
    def family(self) -> Family:
        own = self.description
        settings = own.stated_directions, self.pairs, own.prompt, own.spoken_lang
        return _FAMILIES_BY_NAME[own.family](self.vocabulary, *settings)

    @property
    def language_pairs(self) -> tuple[LanguagePair, ...]:
        return self.pairs

    @property
    def reads_paragraphs(self) -> bool:
        return self.description.reads_paragraphs

    @property
    def reads_speech(self) -> bool:
        return self.family.architecture == "speech"

    @cached_property
    def special_ids(self) -> SpecialIds:
        return SpecialIds(*self._look_up(self.description.roles, "source"))

    @property
    def joins_subwords(self) -> bool:
        return True

    def list_tokens(self, side: Side) -> Sequence[str]:
        return self._tokens[side]

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return self._encode(sentences, "source")

    def encode_targets(self, sentences: Sequence[str]) -> list[list[int]]:
        return self._encode(sentences, "target")

    def get_source_prefix(self, languages: LanguagePair) -> list[int]:
        return self._look_up(self.family.make_prefixes(languages).source, "source")

    def get_source_frame(self, languages: LanguagePair) -> SourceFrame:
        suffix = self._look_up(self.family.make_source_suffix(languages), "source")
        return SourceFrame(self.get_source_prefix(languages), suffix)

    def get_target_prefix(self, languages: LanguagePair) -> list[int]:
        return self._look_up(self.family.make_prefixes(languages).target, "target")

    def decode(self, ids: Iterable[int], *, side: Side = "target", unknown: str = "<unk>") -> str:
        """Return a sentence as text. As in transformers, an unknown token is left out."""
        tokens, special = self.vocabulary.tokens[side], self._special
        ordinary = [i for i in ids if i < len(tokens) and tokens[i] not in special]
        return self.family.join(ordinary, side)

    def format_tokens(self, ids: Iterable[int], *, side: Side = "target") -> str:
        return " ".join(self._tokens[side][i] for i in ids if i != self.special_ids.eos)

    def with_options(self, config: TokenizerConfig) -> "PretrainedTokenizer":
        if given := find_non_defaults(config):
            flag = to_flag(next(iter(given)))
            raise ConfigError(f"A pretrained model has its own tokenizer. Drop {flag}.")
        return self

    def with_prompt(self, config: PromptConfig) -> "PretrainedTokenizer":
        own = self.description
        if config.prompt and own.prompt:
            own = replace(own, prompt=replace(own.prompt, instruction=config.prompt))
            config = replace(config, prompt=None)
        if config.spoken_lang and self.reads_speech:
            own = replace(own, spoken_lang=config.spoken_lang)
            config = replace(config, spoken_lang=None)
        super().with_prompt(config)  # which refuses what is left
        return self if own == self.description else replace(self, description=own)

    def with_languages(self, language_pairs: Sequence[LanguagePair]) -> "PretrainedTokenizer":
        return replace(self, pairs=tuple(language_pairs))

    def with_paragraphs(self, reads_paragraphs: bool) -> "PretrainedTokenizer":
        description = replace(self.description, reads_paragraphs=reads_paragraphs)
        return replace(self, description=description)

    def with_tokens(
        self, characters: Sequence[str] = (), tags: Sequence[str] = ()
    ) -> "PretrainedTokenizer":
        """Return a copy with more characters and language tags, each of which gets a new row."""
        if not (characters or tags):
            return self
        old, new = self.vocabulary, self.vocabulary.with_tokens(characters, tags)
        source_rows, target_rows = (
            rows + len(new.tokens[side]) - len(old.tokens[side])
            for side, rows in zip(SIDES, self.description.rows, strict=True)
        )
        description = replace(
            self.description,
            rows=(source_rows, target_rows),
            special=tuple(new.special),
            added=(*self.description.added, *characters, *tags),
        )
        return replace(self, description=description, vocabulary=new)

    def list_directions(
        self, source_lang: str | None, target_lang: str | None
    ) -> list[LanguagePair]:
        if offered := super().list_directions(source_lang, target_lang):
            return offered
        try:
            return [self.choose_direction(source_lang, target_lang)]
        except ConfigError:
            return []

    def choose_direction(self, source_lang: str | None, target_lang: str | None) -> LanguagePair:
        """Return the direction that the user asks for, and guess neither of its languages."""
        known = super().list_directions(source_lang, target_lang)
        known = known or [*self.pairs] or [*self.description.stated_directions]
        sources, targets = (
            [given] if given else [*dict.fromkeys(filter(None, (pair[side] for pair in known)))]
            for side, given in enumerate((source_lang, target_lang))
        )
        for codes, word, flag in ((targets, "into", "target"), (sources, "from", "source")):
            if len(codes) != 1:
                raise ConfigError(
                    f"The model translates {word} {', '.join(codes) or 'many languages'}. Choose "
                    f"one with --{flag}-lang (-{flag[0]}), or with {flag}_lang in Python."
                )
        direction = LanguagePair(sources[0], targets[0])
        if direction not in self.pairs:
            self.require_same_medium(direction)
            self.family.require_known(direction)
        return direction

    def require_same_medium(self, languages: LanguagePair) -> None:
        """Refuse text for a speech model, and speech for any other."""
        if languages.is_speech and not self.reads_speech:
            raise ConfigError(SPEECH_NEEDS_WHISPER)
        if self.reads_speech and not languages.is_speech:
            raise ConfigError(
                f"{self.family.name} reads speech, so give -s {AUDIO}. To say that it is spoken in "
                f"{languages.source}, add --spoken-lang {languages.source}."
            )

    def require_same_ids(self, data: Tokenizer, checkpoint: object) -> None:
        if not isinstance(data, PretrainedTokenizer):
            raise DataError(
                f"{checkpoint} is a pretrained model, which splits text in its own way. Give it "
                "the text itself, in place of a data-bin, and use it with no other kind of model."
            )
        if self._tokens != data._tokens or self.description.family != data.description.family:
            raise DataError(f"{checkpoint} has another vocabulary.")

    def compute_fingerprints(self) -> dict[str, str]:
        checksum = zlib.crc32(b"".join(file for _, file in sorted(self.vocabulary.files.items())))
        return {"tokenizer": f"{self.source_size} tokens, checksum {checksum:08x}"}

    def to_files(self) -> dict[str, bytes]:
        description = TypeAdapter(Description).dump_json(self.description, exclude_none=True)
        return {**self.vocabulary.files, DESCRIPTION_FILE: description}

    def _encode(self, sentences: Sequence[str], side: Side) -> list[list[int]]:
        eos = self.special_ids.eos
        return [[*self.family.split(sentence, side), eos] for sentence in sentences]

    def _look_up(self, tokens: Iterable[str], side: Side) -> list[int]:
        return [self.vocabulary.ids[side][token] for token in tokens]

    @cached_property
    def _special(self) -> frozenset[str]:
        return frozenset(self.description.special)

    @cached_property
    def _tokens(self) -> Mapping[Side, Sequence[str]]:
        """A name for each row of the model. Some models have spare rows, and BART lacks one."""
        named = {}
        for side, rows in zip(SIDES, self.description.rows, strict=True):
            tokens = self.vocabulary.tokens[side]
            named[side] = [*tokens[:rows], *(f"<spare {n}>" for n in range(rows - len(tokens)))]
        return named


def open_vocabulary(files: Mapping[str, bytes], special: Sequence[str]) -> Vocabulary:
    """Return the vocabulary that the files of a transformers tokenizer hold."""
    return (JsonVocabulary if TOKENIZER_FILE in files else SpmVocabulary)(files, special)


def parse_pretrained_tokenizer(
    language_pairs: Sequence[LanguagePair], files: Mapping[str, bytes], origin: object
) -> PretrainedTokenizer:
    """Rebuild a tokenizer from the result of `PretrainedTokenizer.to_files`."""
    unknown = DataError(f"{origin} holds a tokenizer of a later version. Upgrade mtdist.")
    try:
        description = TypeAdapter(Description).validate_json(files[DESCRIPTION_FILE])
    except ValidationError:
        raise unknown from None
    if description.family not in _FAMILIES_BY_NAME:
        raise unknown
    own = {name: content for name, content in files.items() if name != DESCRIPTION_FILE}
    vocabulary = open_vocabulary(own, description.special)
    return PretrainedTokenizer(description, vocabulary, tuple(language_pairs))
