"""This module writes the last lines of a run from text: its scores, samples and next commands."""

import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import find_non_defaults, flatten, to_flag
from mtdist.config.sections.corpora import CorpusEntry
from mtdist.config.sections.decoding import SearchConfig
from mtdist.data.corpus import ParallelCorpus
from mtdist.logs import escape_controls
from mtdist.text.tokenizer import LanguagePair
from mtdist.training.data import TrainingData
from mtdist.training.reports.status import METRIC_NAMES
from mtdist.training.result import ALL_LINES, Scores
from mtdist.training.train_state import Stats

logger = logging.getLogger(__name__)


class Sample(NamedTuple):
    """A sample is one line with the model's translation and the reference."""

    languages: LanguagePair
    source: str
    translation: str
    reference: str


def log_best_score(
    config: TrainConfig, corpus: ParallelCorpus, scores: Scores, num_updates: int | None
) -> None:
    """Log the score that chose the best checkpoint, and the lines on which it was measured."""
    assert corpus.text
    metric, stats = config.validation.best_checkpoint_metric, next(iter(scores.values()))
    unseen = int((~corpus.text.is_seen).sum())
    lines, seen = (unseen, "has not seen") if unseen else (len(corpus), "has seen")
    mean = ", as the mean over the language pairs" * (len(corpus.parts) > 1)
    when = f", after update {num_updates:,}" if num_updates else ""
    when = ", before the first update" if num_updates == 0 else when
    _log(
        f"best {METRIC_NAMES.get(metric, metric)} {stats[metric]:.2f}{when}, on the {lines:,} "
        f"lines of {corpus.name} that training {seen}{mean}"
    )


def log_scores(heading: str, scores: Scores, search: SearchConfig) -> None:
    """Log a line for each set and language pair."""
    if not scores:
        return
    has_searched = any("bleu" in stats for stats in scores.values())
    _log(f"{heading}{f', with beam {search.beam}' * has_searched}:")
    width = max(map(len, scores))
    for name, stats in scores.items():
        kinds = {"": "unseen lines", ALL_LINES: "lines in all"}
        kinds = kinds if f"{ALL_LINES}lines" in stats else {"": "lines"}
        described = (_describe(stats, prefix, noun) for prefix, noun in kinds.items())
        _log(f"  {name:<{width}}  {'; '.join(described)}")


def log_gains(config: TrainConfig, initial: Scores, best: Scores) -> None:
    """Log what fine-tuning has changed on each validation set. A loss shows forgetting."""
    metric = config.validation.best_checkpoint_metric
    names = [n for n in best if metric in initial.get(n, ()) and metric in best[n]]
    if names:
        _log(f"{METRIC_NAMES.get(metric, metric)} before and after fine-tuning:")
    for name in names:
        old, new = initial[name][metric], best[name][metric]
        _log(f"  {name:<{max(map(len, names))}}  {old:.2f} -> {new:.2f} ({new - old:+.2f})")


def log_samples(samples: Sequence[Sample]) -> None:
    for languages, source, translation, reference in samples:
        _log(f"{f'source ({languages.source}):':<20} {source}")
        _log(f"{f'  translation ({languages.target}):':<20} {translation}")
        _log(f"{'  reference:':<20} {reference}")


def log_next_commands(data: TrainingData, checkpoint: Path | None, search: SearchConfig) -> None:
    """Log commands that use the checkpoint, ready to be pasted into a shell."""
    config, language_pairs = data.config, data.tokenizer.language_pairs
    if checkpoint is None:
        _log("no checkpoint was saved" + " (--no-save)" * config.checkpoints.no_save)
        return
    model = _format_path(checkpoint)
    decoding = _format_flags(search) + _format_flags(config.validation.splitting)
    has_several_targets = len({pair.target for pair in language_pairs}) > 1
    target = ["-t", language_pairs[0].target] * has_several_targets
    folders = (checkpoint.with_name(f"exported{number or ''}") for number in count())
    output = _format_path(next(folder for folder in folders if not os.path.lexists(folder)))
    has_seen_lines = any(c.text and c.text.is_seen.any() for c in (*data.test, *data.valid))
    commands = {
        "translate standard input": ["translate", model, *target, *decoding],
        "evaluate": ["evaluate", model, *_name_corpora(config, has_seen_lines), *decoding],
        "export": ["export", model, "--to", "huggingface", "-o", output],
    }
    for purpose, arguments in commands.items():
        _log(f"to {purpose}: {shlex.join(['mtdist', *arguments])}")


def _name_corpora(config: TrainConfig, has_seen_lines: bool) -> list[str]:
    """Return the flags that name a test or validation file of this node, and how to read it."""
    text = config.text
    entry, *_ = text.test_file or text.valid_file or [CorpusEntry(path=Path("YOUR_TEST_FILE"))]
    flags = ["--test-file", _format_path(entry.path)]
    flags += ["-s", entry.source] if entry.source else []
    flags += ["-t", entry.target] if entry.target else []
    # A flag holds for all corpora, so the training text can be named only if it is read alike.
    readings = {(each.source, each.target, each.columns) for each in (entry, *config.corpora)}
    if has_seen_lines and len(readings) == 1:
        flags += [f"--train-file={each.path}" for each in config.corpora]
    flags += _format_flags(replace(text.format, columns=entry.columns or text.format.columns))
    flags += ["--no-alignment-check"] * text.no_alignment_check
    return flags + _format_flags(config.validation.scoring.tokenization)


def _format_flags(section: object) -> list[str]:
    """Return the flags that give a section its values."""
    values, flags = flatten(section), []
    for name in find_non_defaults(section):
        value = ",".join(values[name]) if isinstance(values[name], list) else values[name]
        flags.append(to_flag(name) if value is True else f"{to_flag(name)}={value}")
    return flags


def _format_path(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _describe(stats: Stats, prefix: str, noun: str) -> str:
    metrics = [m for m in (*METRIC_NAMES, "loss") if prefix + m in stats]
    values = ", ".join(f"{METRIC_NAMES.get(m, m)} {stats[prefix + m]:.2f}" for m in metrics)
    lines = stats.get(f"{prefix}lines")
    return f"{values} on {lines:,.0f} {noun}" if lines else f"no {noun}"


def _log(line: str) -> None:
    logger.info("%s", escape_controls(line))
