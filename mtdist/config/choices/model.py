"""This module chooses the model's shape and its regularization."""

import math

from mtdist.config.choices.tiers import Tier
from mtdist.config.options import Values
from mtdist.config.presets import PRESETS, set_both_sides
from mtdist.config.sections.model import ModelConfig

_SIDES = ("encoder", "decoder")


def choose_shape(tier: Tier, given: Values) -> Values:
    """Choose a shape that fits together with any preset, widths and heads that were given."""
    if "arch" in given:
        preset = PRESETS.get(given["arch"], {}) | given
        width = preset.get("encoder_embed_dim", ModelConfig.encoder_embed_dim)
        is_shared = preset.get("decoder_embed_dim", width) == width
        return {"encoder_embed_dim": width, "share_all_embeddings": is_shared}

    width = _choose_width(tier, given)
    ffn_width = given.get("encoder_ffn_embed_dim") or width * tier.ffn_width // tier.width
    shape = set_both_sides(embed_dim=width, ffn_embed_dim=ffn_width, normalize_before=True)
    for side, layers in zip(_SIDES, tier.layers, strict=True):
        shape[f"{side}_layers"] = layers
        shape[f"{side}_attention_heads"] = _choose_heads(given.get(f"{side}_embed_dim", width))
    shape["share_all_embeddings"] = given.get("decoder_embed_dim", width) == width
    shape["activation_fn"] = "relu" if tier.is_published else "gelu"
    return shape


def choose_regularization(
    tier: Tier, given: Values, *, overfits: bool, may_use_rdrop: bool
) -> Values:
    """Choose the tier's regularization for a run that `overfits`, and a light one for others."""
    choices: Values = {"dropout": tier.dropout if overfits else 0.1}
    if overfits and may_use_rdrop:
        choices |= {"attention_dropout": 0.05, "word_dropout": 0.05}
        choices |= {"rdrop_alpha": 2.0, "rdrop_start": 0.2, "label_smoothing": 0.2}
    else:
        choices |= {"attention_dropout": 0.0, "word_dropout": 0.0}
        choices |= {"rdrop_alpha": 0.0, "label_smoothing": 0.1}
    if given.get("criterion") == "cross_entropy":
        choices["label_smoothing"] = 0.0
    return choices


def _choose_width(tier: Tier, given: Values) -> int:
    """Return a given width, or the tier's, rounded up so that any given heads divide it."""
    if width := given.get("encoder_embed_dim") or given.get("decoder_embed_dim"):
        return int(width)
    multiple = math.lcm(*(given.get(f"{side}_attention_heads", 1) for side in _SIDES))
    return math.ceil(tier.width / multiple) * multiple


def _choose_heads(width: int) -> int:
    """Return a head for every 64 channels, but 4 to 64, or the next lower count that divides."""
    most = min(64, max(4, width // 64))
    return max(count for count in range(1, most + 1) if width % count == 0)
