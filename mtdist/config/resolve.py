"""Precedence: defaults, then the `--arch` preset, then config files in order, then flags."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from mtdist.config.model import ModelConfig
from mtdist.config.options import Values, build, canonical, options_of
from mtdist.config.presets import PRESETS, with_preset
from mtdist.config.train import TrainConfig
from mtdist.config.yaml_files import read_config_file

T = TypeVar("T")


def resolve(config_type: type[T], files: Iterable[Path], flags: Mapping[str, Any]) -> T:
    values: Values = {}
    for path in files:
        values |= read_config_file(config_type, path)
    values |= canonical(config_type, flags, "options")
    restores = values.get("restore_file") or values.get("finetune_from_model")
    if restores and values.get("arch") not in PRESETS:
        # A fork's own preset is only a name here, and the checkpoint knows what it stands for.
        left_open = [name for name in options_of(ModelConfig) if values.get(name) is None]
        values["inherit_options"] = values.get("inherit_options") or left_open or None
    elif "arch" in options_of(config_type):
        values = with_preset(values)
    return build(config_type, values)


def load_config(*files: str | os.PathLike[str], **options: Any) -> TrainConfig:
    """Build the config for `train` from YAML files, with `options` on top.

    Keys and options are `mtdist train`'s flag names: `load_config("recipe.yaml", max_epoch=10)`.
    """
    return resolve(TrainConfig, map(Path, files), options)
