"""This module reads the flags in a checkpoint of any fairseq version, as mtdist's options."""

from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values, collect_options, to_flag, to_option_name
from mtdist.config.presets import PRESETS, apply_preset
from mtdist.config.sections.model import ModelConfig
from mtdist.interop.fairseq.unpickling import to_builtins

DIRECTIONS_FLAG = "mtdist_language_pairs"
"""An export lists its directions under this name if it has several. fairseq ignores them."""

_GROUPS = ("common", "distributed_training", "dataset", "optimization", "checkpoint")
_NAMED_GROUPS = ("task", "criterion", "optimizer", "lr_scheduler")

_UNSUPPORTED_FEATURES = {
    "adaptive_input": "adaptive input embeddings",
    "adaptive_softmax_cutoff": "an adaptive softmax",
    "base_layers": "BASE layers",
    "char_inputs": "character inputs",
    "cross_self_attention": "cross+self-attention",
    "decoder_xformers_att_config": "xFormers attention",
    "encoder_xformers_att_config": "xFormers attention",
    "layer_wise_attention": "layer-wise attention",
    "no_cross_attention": "a decoder that does not attend to the source",
    "quant_noise_pq": "quantization noise",
    "quant_noise_scalar": "scalar quantization",
    "scale_attn": "NormFormer's norm after attention",
    "scale_fc": "NormFormer's norm in the feed-forward block",
    "scale_heads": "NormFormer's head scales",
    "scale_resids": "NormFormer's residual scales",
    "use_sharded_state": "one file for each shard",
}


def read_flags(saved: Values) -> Values:
    """Return the flags that are set, in one flat dict, named as on fairseq's command line."""
    if saved.get("args") is not None:  # fairseq also prefers `args` where a file has `cfg` too
        return _drop_unset(to_builtins(saved["args"]))
    config = to_builtins(saved["cfg"])
    flags: Values = {}
    for group in (*_GROUPS, *_NAMED_GROUPS, "model"):
        values = _drop_unset(config.get(group) or {})
        if name := values.pop("_name", None):
            values.setdefault("arch" if group == "model" else group, name)
        for part in ("encoder", "decoder", "quant_noise"):  # a model that hydra configured
            if isinstance(values.get(part), dict):
                values |= {f"{part}_{k}": v for k, v in _drop_unset(values.pop(part)).items()}
        flags |= values
    return flags


def find_unsupported_feature(flags: Values) -> str | None:
    """Return a feature that these flags ask for and that mtdist's transformer lacks, if any."""
    for name, feature in _UNSUPPORTED_FEATURES.items():
        if flags.get(name):
            return f"{feature} ({to_flag(name)})"
    return None


def convert_model_flags(flags: Values) -> Values:
    """Return the model's options. A flag that the file lacks takes the preset's value."""
    older_names = {
        "max_source_positions": flags.get("max_positions"),
        "max_target_positions": flags.get("max_positions"),
    }
    values = older_names | {
        name: flags[name] for name in collect_options(ModelConfig) if name in flags
    }
    values["activation_dropout"] = flags.get("activation_dropout") or flags.get("relu_dropout", 0)
    if values.get("arch") not in PRESETS:  # a fork's own preset, whose shape the flags give
        values["arch"] = "transformer"
    if values.get("share_all_embeddings"):  # implied; fairseq stores it as if it had been typed
        values["share_decoder_input_output_embed"] = False
    return apply_preset(values)


def convert_training_flags(flags: Values) -> Values:
    """Return the flags that describe the run, where mtdist has the option and allows the value."""
    values = {}
    for name, option in collect_options(TrainConfig).items():
        spellings = (name, *map(to_option_name, option.flag.aliases))
        stored = [flags[spelling] for spelling in spellings if spelling in flags]
        stored += [value for value in option.flag.shorthands if flags.get(value) is True]
        if stored and not option.flag.per_node:
            kind: TypeAdapter[Any] = TypeAdapter(option.field.rebuild_annotation())
            with suppress(ValidationError):
                values[name] = kind.dump_python(kind.validate_python(stored[0]), mode="json")
    return values


def _drop_unset(values: Values) -> Values:
    return {name: value for name, value in values.items() if value is not None}
