"""This module defines what a pretrained tokenizer needs from the files of its vocabulary."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mtdist.text.tokenizer import SIDES, Side

CONFIG_FILE, _ADDED_TOKENS_FILE = "tokenizer_config.json", "added_tokens.json"


class Vocabulary(ABC):
    """A vocabulary splits text into the ids that transformers' tokenizer would give.

    There is one difference: text that spells one of the `special` tokens stays text.
    """

    def __init__(self, files: Mapping[str, bytes], special: Sequence[str]) -> None:
        self.files, self.special = files, special

    @property
    @abstractmethod
    def tokens(self) -> Mapping[Side, Sequence[str]]:
        """The tokens of each side, in the order of their ids."""

    @cached_property
    def ids(self) -> Mapping[Side, Mapping[str, int]]:
        """The id of each token, for each side."""
        return {side: {token: i for i, token in enumerate(self.tokens[side])} for side in SIDES}

    @abstractmethod
    def split(self, text: str, side: Side) -> list[int]:
        """Return the ids of a text, with nothing before or after them."""

    @abstractmethod
    def join(self, ids: Sequence[int], side: Side) -> str:
        """Return the text that ordinary tokens spell."""

    @abstractmethod
    def normalize(self, text: str, side: Side) -> str:
        """Return the text as it is just before it is split."""

    @abstractmethod
    def _extend_files(self, characters: Sequence[str], tags: Sequence[str]) -> dict[str, bytes]:
        """Return the files that change if the vocabulary gains these tokens."""

    def with_tokens(self, characters: Sequence[str], tags: Sequence[str]) -> "Vocabulary":
        """Return a vocabulary with more tokens, in which all other text keeps its ids.

        A character joins the subword model itself. As an "added token" of transformers, it would
        cut its word in two, and the second half would come back with a space before it.
        """
        files = {**self.files, **self._extend_files(characters, tags)}
        extended = type(self)(files, [*self.special, *tags])
        ids, config = extended.ids["source"], json.loads(files[CONFIG_FILE])
        if listed := config.get("added_tokens_decoder"):
            config["added_tokens_decoder"] = {ids[t["content"]]: t for t in listed.values()}
            files[CONFIG_FILE] = dump_json(config)
        if content := files.get(_ADDED_TOKENS_FILE):
            files[_ADDED_TOKENS_FILE] = dump_json({t: ids[t] for t in json.loads(content)})
        return extended


def order_by_id(tokens: Mapping[int, str]) -> list[str]:
    """Return the tokens in the order of their ids, with a name for each id that has none."""
    return [tokens.get(index, f"<unused {index}>") for index in range(max(tokens) + 1)]


def dump_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=1).encode()
