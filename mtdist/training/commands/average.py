"""This module implements `mtdist average`, which writes the mean of several checkpoints."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from mtdist.checkpoint.file import Checkpoint, is_average, read_summary, write_checkpoint
from mtdist.checkpoint.names import (
    EPOCH_PATTERN,
    KEPT_BEST_PATTERN,
    LAST,
    PREVIOUS,
    UPDATE_PATTERN,
    has_last_checkpoint,
    is_checkpoint_name,
)
from mtdist.config.commands.average import AverageConfig
from mtdist.errors import ConfigError, DataError
from mtdist.files import atomic_file
from mtdist.interop.loading import (
    is_fairseq_file,
    load_checkpoint,
    load_training_options,
    load_with_data,
)

logger = logging.getLogger(__name__)


def average(config: AverageConfig) -> None:
    """Write a checkpoint whose weights are the mean of those of the chosen checkpoints."""
    paths, output = _choose_inputs(config), config.output
    _require_replaceable(output, paths)
    logger.info("averaging %s", ", ".join(map(str, paths)))
    averaged = _compute_mean(paths, config)
    with atomic_file(output) as partial:
        write_checkpoint(averaged, partial, load_training_options(paths[0]))
    logger.info("Finished writing averaged checkpoint to %s", output)


def _require_replaceable(output: Path, inputs: Sequence[Path]) -> None:
    """Refuse an output that would replace any file except an earlier average."""
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise ConfigError(f"--output {output} is an input. Choose another name.")
    is_among_checkpoints = is_checkpoint_name(output) and has_last_checkpoint(output.parent)
    if is_among_checkpoints or output.stem in (LAST, PREVIOUS):
        raise ConfigError(f"--output {output} is a name that a run saves under. Choose another.")
    is_replaceable = output.is_file() and (not output.stat().st_size or is_average(output))
    if output.exists() and not is_replaceable:
        raise ConfigError(
            f"--output {output} exists and is no earlier average, so it would be lost. "
            "Choose another name, or delete it first."
        )


def _compute_mean(paths: Sequence[Path], config: AverageConfig) -> Checkpoint:
    first, _ = load_with_data(paths[0], config.data, config.source_lang, config.target_lang)
    first = first.merge()  # the mean of two adapters' factors is not the mean of the adapters
    sums = {name: weight.double() for name, weight in first.weights.items()}
    first = replace(first, weights={})
    for path in paths[1:]:
        other = load_checkpoint(path, first.tokenizer).merge()
        if other.pretrained != first.pretrained:
            raise DataError(f"{paths[0]} and {path} come from different pretrained models.")
        if differences := first.model_config.list_shape_differences(other.model_config):
            raise DataError(
                f"{paths[0]} and {path} hold different models: {'; '.join(differences)}."
            )
        for name, total in sums.items():
            total += other.weights[name]
    weights = {name: (total / len(paths)).to(torch.float32) for name, total in sums.items()}
    return replace(first, weights=weights)


def _choose_inputs(config: AverageConfig) -> Sequence[Path]:
    counts = {
        EPOCH_PATTERN: config.num_epoch_checkpoints,
        UPDATE_PATTERN: config.num_update_checkpoints,
        KEPT_BEST_PATTERN: config.num_best_checkpoints,
    }
    for pattern, count in counts.items():
        if count:
            found = _rank_checkpoints(config.inputs[0], pattern, config.checkpoint_upper_bound)
            if len(found) < count:
                names = ", ".join(path.name for path in found) or "none"
                raise DataError(
                    f"{config.inputs[0]} has {len(found)} such checkpoints, not {count}: {names}."
                )
            return found[:count]
    if folders := [path for path in config.inputs if path.is_dir()]:
        raise ConfigError(
            f"{folders[0]} is a folder. Add a flag such as --num-epoch-checkpoints N."
        )
    return config.inputs


def _rank_checkpoints(
    folder: Path, pattern: re.Pattern[str], upper_bound: int | None
) -> list[Path]:
    """Return the folder's checkpoints whose names match, the latest or the best first."""
    if not folder.is_dir():
        raise DataError(f"There is no folder {folder}.")
    files = {p.stem: p for suffix in ("pt", "safetensors") for p in folder.glob(f"*.{suffix}")}
    matches = {path: pattern.fullmatch(name) for name, path in files.items() if path.exists()}
    numbers = {path: float(match[1]) for path, match in matches.items() if match}
    numbers = {path: n for path, n in numbers.items() if not upper_bound or n <= upper_bound}
    ours = {path: read_summary(path) for path in numbers if not is_fairseq_file(path)}
    latest = max(ours.values(), key=lambda summary: summary.recency, default=None)
    if pattern is not KEPT_BEST_PATTERN:
        earlier_stages = {path for path, s in ours.items() if latest and s.stage != latest.stage}
        return sorted(numbers.keys() - earlier_stages, key=lambda path: -numbers[path])
    if latest and (reference := latest.score):
        scores = {
            p: s.score for p, s in ours.items() if s.score and s.score.is_comparable(reference)
        }
        return sorted(scores, key=lambda path: -scores[path].signed_value)
    # fairseq's files do not say which way is better.
    return sorted(numbers, key=lambda path: numbers[path] * (-1 if "bleu" in path.name else 1))
