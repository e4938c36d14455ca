"""This module holds fairseq's `--arch` presets, as differences from `ModelConfig`'s defaults."""

import math

from mtdist.config.options import Values, build, suggest_nearest
from mtdist.config.sections.model import ModelConfig
from mtdist.errors import ConfigError


def set_both_sides(**values: object) -> Values:
    """Return each value twice, as an `encoder_` option and as a `decoder_` option."""
    return {f"{side}_{name}": v for side in ("encoder", "decoder") for name, v in values.items()}


_BIG = set_both_sides(embed_dim=1024, ffn_embed_dim=4096, attention_heads=16) | {"dropout": 0.3}

PRESETS: dict[str, Values] = {
    "transformer": {},
    "transformer_wmt_en_de": {},
    "transformer_tiny": set_both_sides(layers=2, attention_heads=2)
    | {"encoder_embed_dim": 64, "encoder_ffn_embed_dim": 64},
    "transformer_iwslt_de_en": set_both_sides(embed_dim=512, ffn_embed_dim=1024, attention_heads=4),
    "transformer_vaswani_wmt_en_de_big": _BIG,
    "transformer_vaswani_wmt_en_fr_big": _BIG | {"dropout": 0.1},
    "transformer_wmt_en_de_big": _BIG | {"attention_dropout": 0.1},
    "transformer_wmt_en_de_big_t2t": _BIG
    | set_both_sides(normalize_before=True)
    | {"attention_dropout": 0.1, "activation_dropout": 0.1},
}


def apply_preset(values: Values) -> Values:
    """Return `values`, with the unset model options filled in from the preset that `arch` names."""
    given = {name: value for name, value in values.items() if value is not None}
    arch = str(given.get("arch", "transformer"))
    if arch not in PRESETS:
        raise ConfigError(
            f"--arch {arch} is not supported.{suggest_nearest(arch, PRESETS)}\n"
            f"The presets are: {', '.join(PRESETS)}. A fork's own transformer preset needs "
            "--restore-file, or --arch transformer and its shape as flags or in a --config file."
        )
    merged = PRESETS[arch] | given
    # As in fairseq, the decoder's widths follow the encoder's; its depth and heads do not.
    for size in ("embed_dim", "ffn_embed_dim"):
        if f"encoder_{size}" in merged:
            merged.setdefault(f"decoder_{size}", merged[f"encoder_{size}"])
    width = merged.get("decoder_embed_dim", ModelConfig.decoder_embed_dim)
    if str(merged.get("decoder_output_dim", width)) != str(width):
        raise ConfigError(
            f"--decoder-output-dim {merged['decoder_output_dim']} is not supported: the output "
            f"layer is as wide as the decoder, which has --decoder-embed-dim {width}."
        )
    return merged


def describe_presets() -> str:
    """Return the names and sizes of the presets, for the help of `--arch`."""
    names_by_size: dict[str, list[str]] = {}
    for arch in PRESETS:
        shape = build(ModelConfig, apply_preset({"arch": arch})).encoder
        size = f"{shape.layers}, {shape.width}, {shape.ffn_width}, {shape.heads}"
        names_by_size.setdefault(size, []).append(arch)
    groups = (f"{', '.join(names)} ({size})" for size, names in names_by_size.items())
    return (
        "The presets, with the layers, width, feed-forward width and heads of both the encoder and "
        f"the decoder, are: {'; '.join(groups)}. The big ones differ in dropout, and t2t is "
        "pre-norm."
    )


def fill_placeholder_shape(values: Values) -> Values:
    """Return `values`, with unset widths and head counts filled in so that validation passes.

    The real shape is read from a checkpoint later. Until then, the defaults might not be divisible
    by the widths and head counts that the user did give.
    """
    given = {name: value for name, value in values.items() if value is not None}
    heads = [str(given.get(f"{side}_attention_heads", 1)) for side in ("encoder", "decoder")]
    divisible_width = 4 * math.prod(int(count) for count in heads if count.isdecimal())
    width = given.get("encoder_embed_dim") or given.get("decoder_embed_dim") or divisible_width
    return set_both_sides(embed_dim=width, attention_heads=1) | given
