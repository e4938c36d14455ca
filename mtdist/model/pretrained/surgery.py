"""This module changes a pretrained model's stored weights: it merges adapters and adds tokens.

It needs neither transformers nor PEFT.
"""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mtdist.config.options import Values
from mtdist.model.pretrained.spec import LORA_ALPHA, NEW_ROWS_PREFIX, OUTPUT_BIAS, PretrainedSpec
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer
from mtdist.text.tokenizer import Side

Weights = dict[str, Tensor]

_LORA_A, _LORA_B = ".lora_A.weight", ".lora_B.weight"
_ID_KEYS = ("_token_id", "_words_ids", "suppress_tokens")


def select_adapters(weights: Mapping[str, Tensor]) -> Weights:
    """Return the matrices of LoRA."""
    return {name: w for name, w in weights.items() if name.endswith((_LORA_A, _LORA_B))}


def merge_corrections(spec: PretrainedSpec, weights: Mapping[str, Tensor]) -> Weights:
    """Return the weights with the corrections of new rows added to their matrices."""
    merged = dict(weights)
    for name in spec.token_matrices if spec.new_rows else ():
        correction = merged.pop(NEW_ROWS_PREFIX + name)
        merged[name] = merged[name].index_add(0, torch.tensor(spec.new_rows), correction)
    return merged


def merge_adapters(weights: Mapping[str, Tensor]) -> Weights:
    """Return the weights with each adapter added to its matrix, in the base's full precision."""
    merged = dict(weights)
    for module in [name.removesuffix(_LORA_A) for name in weights if name.endswith(_LORA_A)]:
        a, b, name = merged.pop(module + _LORA_A), merged.pop(module + _LORA_B), f"{module}.weight"
        merged[name] = merged[name].addmm(b, a, alpha=LORA_ALPHA / len(a))
    return merged


def add_rows(
    spec: PretrainedSpec,
    weights: Mapping[str, Tensor],
    old: PretrainedTokenizer,
    new: PretrainedTokenizer,
) -> tuple[PretrainedSpec, Weights]:
    """Return the model with a row for each token that `new` has added to `old`.

    Every other row follows its token, since OPUS-MT's padding and M2M100's tags move back.
    """
    grown = dict(weights)
    for name, side in spec.token_matrices.items():
        grown[name] = _grow(weights[name], old, new, side)
    if OUTPUT_BIAS in weights:
        grown[OUTPUT_BIAS] = _grow(weights[OUTPUT_BIAS].T, old, new, "target").T.contiguous()

    old_tokens, new_ids = old.list_tokens("target"), new.vocabulary.ids["target"]
    config, generation = (
        _map_ids(settings, lambda index: new_ids.get(old_tokens[index], index))
        for settings in (spec.config, spec.generation)
    )
    sizes = {"vocab_size": new.source_size, "decoder_vocab_size": new.target_size}
    config |= {key: size for key, size in sizes.items() if key in config}
    added = tuple(sorted(new_ids[t] for t in set(new.list_tokens("target")) - set(old_tokens)))
    return replace(spec, config=config, generation=generation, new_rows=added), grown


def _grow(matrix: Tensor, old: PretrainedTokenizer, new: PretrainedTokenizer, side: Side) -> Tensor:
    """Return a matrix for the new tokens. A new row is the mean of those of similar tokens."""
    old_ids = {token: index for index, token in enumerate(old.list_tokens(side))}
    tokens, tags = new.list_tokens(side), set(new.family.tags.values())
    grown = matrix[torch.tensor([old_ids.get(token, 0) for token in tokens])]

    def classify(token: str) -> str:
        return "tag" if token in tags else unicodedata.category(token)[0] if len(token) == 1 else ""

    kinds = {index: classify(token) for index, token in enumerate(tokens) if token not in old_ids}
    for kind in set(kinds.values()):
        similar = [index for token, index in old_ids.items() if classify(token) == kind]
        rows = [index for index in kinds if kinds[index] == kind]
        grown[rows] = (matrix[similar] if similar else matrix).mean(0)
    return grown


def _map_ids(settings: Values, move: Callable[[int], int]) -> Values:
    """Return the settings with `move` applied to each token id that they hold."""

    def convert(value: object) -> object:
        if isinstance(value, Sequence):
            return [*map(convert, value)]
        return move(value) if isinstance(value, int) else value

    return {key: convert(v) if key.endswith(_ID_KEYS) else v for key, v in settings.items()}
