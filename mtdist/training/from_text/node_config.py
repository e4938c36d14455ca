"""This module makes a node's config from its own options and those that node0 has decided."""

from collections.abc import Sequence
from pathlib import Path

from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values, build, collect_options, flatten
from mtdist.config.presets import apply_preset

RETENTION_OPTIONS = {
    *("no_epoch_checkpoints", "keep_last_epochs"),
    *("keep_interval_updates", "keep_interval_updates_pattern"),
}
# Nodes may differ in these options, but a node may take node0's values. No path or device is among
# them, so that node0 cannot choose where another node reads and writes.
_INHERITED_OPTIONS = RETENTION_OPTIONS | {
    *("source_lang", "target_lang", "log_interval", "log_format"),
    *("checkpoint_activations", "cpu_offload", "startup_timeout", "distributed_timeout"),
}


def keep_inheritable(values: Values) -> Values:
    """Return those of `values` that a node may take from node0, or from a checkpoint."""
    shared = {name for name, o in collect_options(TrainConfig).items() if not o.flag.per_node}
    return {name: v for name, v in values.items() if name in shared or name in _INHERITED_OPTIONS}


def get_given_options(config: TrainConfig) -> Values:
    """Return the values that the user has set."""
    values = flatten(config)
    return {name: values[name] for name in config.preparation.given_options or ()}


def apply_choices(config: TrainConfig, choices: Values, folders: Sequence[Path]) -> TrainConfig:
    """Return the config of a node whose data lies in `folders`. The node's own options win."""
    given, choices = get_given_options(config), keep_inheritable(choices)
    record = {"given_options": list(given), "choices": choices, "prepared_folders": folders}
    return build(TrainConfig, apply_preset(choices | given) | record)
