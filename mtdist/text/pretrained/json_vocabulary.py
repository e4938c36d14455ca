"""This module reads and extends a `tokenizer.json`, which all families but two have."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mtdist.errors import ConfigError
from mtdist.text.pretrained.vocabulary import Vocabulary, dump_json, order_by_id
from mtdist.text.tokenizer import SIDES, Side

TOKENIZER_FILE = "tokenizer.json"

_UNWRITABLE = "\0 "  # no text holds a space by the time that it is matched against pieces
_TAG_OPTIONS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


class JsonVocabulary(Vocabulary):
    """This vocabulary serves both sides, through the `tokenizers` library."""

    @cached_property
    def tokens(self) -> Mapping[Side, Sequence[str]]:
        return dict.fromkeys(SIDES, _list_tokens(self._parse()))

    def split(self, text: str, side: Side) -> list[int]:
        # The library's batch method starts threads, which a forked process would lose.
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids

    def split_markup(self, text: str) -> list[int]:
        """Return the ids of a prompt, in which special tokens are what they spell."""
        self._backend.encode_special_tokens = False
        try:
            return self.split(text, "source")
        finally:
            self._backend.encode_special_tokens = True

    def join(self, ids: Sequence[int], side: Side) -> str:
        return str(self._backend.decode(ids)).strip()

    def normalize(self, text: str, side: Side) -> str:
        normalizer = self._backend.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    def _extend_files(self, characters: Sequence[str], tags: Sequence[str]) -> dict[str, bytes]:
        content = self._parse()
        model, tokens = content["model"], [*_list_tokens(content), *characters, *tags]
        # Added tokens are numbered from the end of the subword model, so they must join it first.
        if isinstance(model["vocab"], list):
            lowest = min(score for _, score in model["vocab"])
            model["vocab"] += [[token, lowest] for token in tokens[len(model["vocab"]) :]]
        else:
            model["vocab"] = {token: index for index, token in enumerate(tokens)}
        content["added_tokens"] += [
            {"id": index, "content": tag, **_TAG_OPTIONS, "special": True}
            for index, tag in enumerate(tags, len(tokens) - len(tags))
        ]
        return {TOKENIZER_FILE: dump_json(content)}

    def _parse(self) -> Any:
        return json.loads(self.files[TOKENIZER_FILE])

    @cached_property
    def _backend(self) -> Any:
        try:
            import tokenizers
        except ImportError:
            raise ConfigError("A pretrained model needs: pip install transformers") from None

        content, special = self._parse(), set(self.special)
        pieces = content["model"]["vocab"]
        # A unigram model would find its special pieces in text, unless they are renamed.
        if isinstance(pieces, list):
            # transformers gives every T5 the unknown id 2, which in MADLAD ends the sentence.
            content["model"]["unk_id"] = self.ids["source"].get("<unk>", content["model"]["unk_id"])
            for piece in pieces:
                piece[0] = _UNWRITABLE * (piece[0] in special) + piece[0]
            for added in content["added_tokens"]:
                added["content"] = _UNWRITABLE * (added["content"] in special) + added["content"]
        else:  # a BPE model could reach one by its merges
            merges = content["model"]["merges"]
            merges[:] = [pair for pair in merges if "".join(pair) not in special]
        for added in content["added_tokens"]:
            added["special"] |= added["content"] in special
        content |= {"post_processor": None, "truncation": None, "padding": None}
        backend = tokenizers.Tokenizer.from_str(json.dumps(content))
        backend.encode_special_tokens = True
        return backend


def _list_tokens(content: Any) -> list[str]:
    pieces = content["model"]["vocab"]
    if isinstance(pieces, list):
        by_id = {index: token for index, (token, _) in enumerate(pieces)}
    else:
        by_id = {index: token for token, index in pieces.items()}
    by_id |= {added["id"]: added["content"] for added in content["added_tokens"]}
    return order_by_id(by_id)
