"""This module sets up logging, with the same prefix on each line as fairseq's."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


def log_to(stream: TextIO, level: int = logging.INFO) -> None:
    """Send the log to `stream`, unless the program has set up logging itself."""
    logging.basicConfig(
        stream=stream,
        level=level,
        format="%(asctime)s | %(levelname)s | %(name)s | %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )


@contextmanager
def silence_loggers(*names: str) -> Iterator[None]:
    """Drop the remarks and warnings of these packages during the block."""
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def escape_controls(text: str, keep: str = "") -> str:
    """Escape control characters, so that foreign text cannot steer a terminal or forge a line."""
    controls = r"[\x00-\x1f\x7f-\x9f\u2028\u2029]"
    return re.sub(controls, lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)
