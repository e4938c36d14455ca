"""This module merges the sources of option values into one config.

Each source overrides those before it: defaults, the `--arch` preset, config files in order, flags.
"""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from mtdist.config.choices.facts import CorpusSize, Hardware
from mtdist.config.choices.training import choose_training_options
from mtdist.config.commands.train import TrainConfig, names_text
from mtdist.config.fairseq.rules import FairseqRules
from mtdist.config.options import Values, build, collect_options, normalize_keys, parse_each
from mtdist.config.parsing.yaml_files import read_config_file
from mtdist.config.presets import PRESETS, apply_preset, fill_placeholder_shape
from mtdist.config.sections.corpora import PreparationConfig
from mtdist.config.sections.model import ModelConfig

T = TypeVar("T")
logger = logging.getLogger(__name__)


def resolve(config_type: type[T], files: Iterable[Path], flags: Mapping[str, Any]) -> T:
    """Return the config that `files` and `flags` describe. Keys of `flags` may be any spelling."""
    values, notes = merge_sources(config_type, files, flags)
    return build_and_log_notes(config_type, values, notes)


def build_and_log_notes(config_type: type[T], values: Values, notes: Iterable[str]) -> T:
    """Return the config, and log the notes only if it is valid, so that an error stands alone."""
    config = build(config_type, values)
    for note in notes:
        # Until a program sets up logging, warnings go to standard error.
        logger.warning("note: %s", note)
    return config


def merge_sources(
    config_type: type, files: Iterable[Path], flags: Mapping[str, Any]
) -> tuple[Values, list[str]]:
    """Return the unvalidated value of each option that is set, and notes on fairseq's flags."""
    rules = FairseqRules(config_type)
    sources = [*((str(path), read_config_file(path)) for path in files), ("options", flags)]
    # This comes first, because a recipe for another model is full of keys that are unknown here.
    rules.refuse_unsupported(*(source for _, source in sources))
    values: Values = {}
    for origin, source in sources:
        overrides = normalize_keys(config_type, source, origin, rules.fairseq_only)
        # An overridden name moves to the end, since `rewrite` lets the later of two names win.
        values = {name: v for name, v in values.items() if name not in overrides} | overrides
    values, notes = rules.rewrite(values)
    restores = any(map(values.get, ("restore_file", "finetune_from_model", "continue_once")))
    if config_type is TrainConfig and names_text(values):
        values = _add_provisional_choices(values)
    elif restores and values.get("arch") not in PRESETS:
        # No known preset gives the shape, so the checkpoint supplies the options that are unset.
        unset = [name for name in collect_options(ModelConfig) if values.get(name) is None]
        values["inherit_options"] = values.get("inherit_options") or unset or None
        values = fill_placeholder_shape(values)
    elif "arch" in collect_options(config_type):
        values = apply_preset(values)
    return values, notes


def _add_provisional_choices(values: Values) -> Values:
    """Fill in the choices for a typical corpus, so that the given options can be checked now.

    The real choices replace these once the text has been read.
    """
    given = parse_each(TrainConfig, values | dict.fromkeys(collect_options(PreparationConfig)))
    choices = choose_training_options(CorpusSize(), Hardware(), given)
    typed = {name: value for name, value in values.items() if value is not None}
    return apply_preset(choices | typed) | {"given_options": list(given)}


def load_config(*files: str | os.PathLike[str], **options: Any) -> TrainConfig:
    """Build the config for `train` from YAML files, with `options` on top.

    Keys and options are `mtdist train`'s flag names: `load_config("recipe.yaml", max_epoch=10)`.
    The result is for `train`; its attributes are not public.
    """
    return resolve(TrainConfig, map(Path, files), options)
