"""This module runs `mtdist evaluate`."""

import logging
import sys

from mtdist.config.commands.evaluate import EvaluateConfig
from mtdist.config.options import flatten
from mtdist.config.parsing.flags import parse_flags
from mtdist.logs import log_to
from mtdist.terminal import enable_progress_bars


def run(arguments: list[str]) -> None:
    config = parse_flags(EvaluateConfig, "mtdist evaluate", arguments)
    log_to(sys.stderr)
    logging.getLogger("sacrebleu").setLevel(logging.WARNING)  # it logs each step of the bootstrap

    from mtdist.decoding.commands.evaluate import format_json, format_tables
    from mtdist.decoding.evaluation import evaluate

    with enable_progress_bars(wanted=not config.progress.no_progress_bar):
        results = evaluate(config.systems, **flatten(config.evaluation))
    print(format_json(results) if config.json else format_tables(results))
