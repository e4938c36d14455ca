"""This module reads and extends sentencepiece models whose ids stand in a `vocab.json`.

OPUS-MT has a model for each side, and M2M100 one for both.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import sentencepiece

from mtdist.text.pretrained.vocabulary import Vocabulary, dump_json, order_by_id
from mtdist.text.tokenizer import SIDES, Side

_SHARED_MODEL, _SOURCE_IDS, _TARGET_IDS = (
    "sentencepiece.bpe.model",
    "vocab.json",
    "target_vocab.json",
)
_UNKNOWN, _PAD = "<unk>", "<pad>"


class SpmVocabulary(Vocabulary):
    """In this vocabulary, the special tokens that `vocab.json` lacks follow it in their order."""

    @cached_property
    def tokens(self) -> Mapping[Side, Sequence[str]]:
        listed = {side: self._read_tokens(self._name_ids_file(side)) for side in SIDES}
        known = set(listed["source"])
        following = [token for token in self.special if token not in known]
        return {side: [*tokens, *following] for side, tokens in listed.items()}

    def split(self, text: str, side: Side) -> list[int]:
        ids, pieces = self._text_ids[side], self._models[side].encode(text, out_type=str)
        unknown = self.ids[side][_UNKNOWN]
        return [ids.get(piece, unknown) for piece in pieces]

    def join(self, ids: Sequence[int], side: Side) -> str:
        text: str = self._models[side].decode_pieces([self.tokens[side][index] for index in ids])
        return text.replace("▁", " ").strip()  # a piece of the other side's model keeps its mark

    def normalize(self, text: str, side: Side) -> str:
        return str(self._models[side].normalize(text)).replace("▁", " ")

    def _extend_files(self, characters: Sequence[str], tags: Sequence[str]) -> dict[str, bytes]:
        files = {}
        for name in {self._name_model_file(side) for side in SIDES}:
            files[name] = _add_pieces(self.files[name], characters)
        for name in {self._name_ids_file(side) for side in SIDES}:
            tokens = self._read_tokens(name)
            # CTranslate2 drops OPUS-MT's last row, so that must stay the padding.
            end = len(tokens) - (tokens[-1] == _PAD)
            known = set(tokens)
            tokens[end:end] = [token for token in (*characters, *tags) if token not in known]
            files[name] = dump_json({token: index for index, token in enumerate(tokens)})
        return files

    @cached_property
    def _models(self) -> Mapping[Side, Any]:
        load = sentencepiece.SentencePieceProcessor
        return {side: load(model_proto=self.files[self._name_model_file(side)]) for side in SIDES}

    @cached_property
    def _text_ids(self) -> Mapping[Side, Mapping[str, int]]:
        special = set(self.special)
        return {s: {t: i for t, i in self.ids[s].items() if t not in special} for s in SIDES}

    def _name_model_file(self, side: Side) -> str:
        return _SHARED_MODEL if _SHARED_MODEL in self.files else f"{side}.spm"

    def _name_ids_file(self, side: Side) -> str:
        return _TARGET_IDS if side == "target" and _TARGET_IDS in self.files else _SOURCE_IDS

    def _read_tokens(self, name: str) -> list[str]:
        by_id = {index: token for token, index in json.loads(self.files[name]).items()}
        return order_by_id(by_id)


def _add_pieces(serialized: bytes, characters: Sequence[str]) -> bytes:
    """Return a sentencepiece model with these characters, as its least likely pieces."""
    from sentencepiece import sentencepiece_model_pb2 as schema  # few runs need protobuf

    model = schema.ModelProto.FromString(serialized)  # type: ignore[attr-defined]
    known, lowest = {p.piece for p in model.pieces}, min(p.score for p in model.pieces)
    for character in characters:
        if character not in known:
            model.pieces.add(piece=character, score=lowest)
    return bytes(model.SerializeToString())
