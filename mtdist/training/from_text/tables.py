"""This module logs what was made of a run's text, and which options were chosen."""

import json
import logging
import shlex
from collections.abc import Sequence
from itertools import zip_longest

from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values, collect_options, to_flag
from mtdist.data.prepared.preparer import PreparedData
from mtdist.data.prepared.survey import TrainingText
from mtdist.logs import escape_controls

logger = logging.getLogger(__package__)

_LINE_WIDTH = 90
_TOPICS = {
    "SubwordConfig": "vocabulary",
    "CorporaConfig": "data",
    "ModelConfig": "model",
    "OptimizationConfig": "training",
    "DeviceConfig": "training",
    "ScheduleConfig": "schedule",
    "BatchLimitsConfig": "batch",
    "BatchConfig": "batch",
    "LinkConfig": "link",
    "ValidationConfig": "validation",
    "TranslationScoringConfig": "validation",
}


def log_data(text: TrainingText, data: PreparedData) -> None:
    """Log a table of the pairs that were left out and why, and the lines that training has seen."""
    surveys, held_out = text.survey.corpora, data.ids.read_held_out()
    causes = list(dict.fromkeys(cause for survey in surveys for cause in survey.left_out))
    table = [["corpus", "read", *causes, "held out", "same source", "training"]]
    for corpus, survey, part, held in zip(
        text.corpora, surveys, data.ids.parts, held_out, strict=True
    ):
        left_out = [survey.left_out.get(cause, 0) for cause in causes]
        same_source = survey.kept - part.pairs - len(held)
        counts = (survey.kept + sum(left_out), *left_out, len(held), same_source, part.pairs)
        table.append(
            [
                escape_controls(f"{corpus.path} {corpus.languages}"),
                *(f"{count:,}" for count in counts),
            ]
        )
    _log_table([column for column in zip(*table, strict=True) if set(column[1:]) != {"0"}])
    for index, (corpus, survey) in enumerate(zip(text.corpora, surveys, strict=True)):
        if survey.left_out:
            logger.info("left out of %s: see %s", corpus.path, text.locate_left_out(index))
    for judging in (*data.manifest.valid, *data.manifest.test):
        if seen := judging.seen_count:
            logger.info(
                f"{seen:,} of the {judging.size:,} sources in {judging.name} "
                f"({seen / judging.size:.0%}) also stand in the training text. They stay there, "
                "and the other lines judge the model."
            )


def log_choices(choices: Values, *, is_resumed: bool) -> None:
    """Log the choices as the flags that would set them, with a line for each topic."""
    by_topic: dict[str, list[str]] = {}
    for name, option in collect_options(TrainConfig).items():
        if name in choices and _is_worth_logging(choices[name], option.field.default):
            topic = _TOPICS.get(option.section.__name__, "saving")
            by_topic.setdefault(topic, []).append(_format_flag(name, choices[name]))
    when = "at this run's first start" if is_resumed else "for this text"
    logger.info("chosen %s, unless a flag says otherwise:", when)
    for topic, flags in by_topic.items():
        lines = [flags[0]]
        for flag in flags[1:]:
            fits = len(lines[-1]) + len(flag) < _LINE_WIDTH
            lines[-1:] = [f"{lines[-1]} {flag}"] if fits else [lines[-1], flag]
        for heading, line in zip_longest([topic], lines, fillvalue=""):
            logger.info("  %-11s%s", heading, line)


def _is_worth_logging(choice: object, default: object) -> bool:
    return choice != default or bool(choice and choice != "auto")


def _format_flag(name: str, value: object) -> str:
    match value:
        case bool():
            return to_flag(name) + ("" if value else "=false")
        case list():
            return f"{to_flag(name)} {','.join(map(str, value))}"
        case dict():
            return f"{to_flag(name)} {shlex.quote(json.dumps(value))}"
    return f"{to_flag(name)} {value}"


def _log_table(columns: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in columns]
    for first, *others in zip(*columns, strict=True):
        logger.info("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]))
