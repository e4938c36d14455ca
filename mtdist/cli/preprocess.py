"""This module runs `mtdist preprocess`."""

import sys
from functools import partial
from pathlib import Path

from mtdist.checkpoint.file_types import is_checkpoint
from mtdist.config.commands.preprocess import PreprocessConfig
from mtdist.config.parsing.flags import parse_flags
from mtdist.data.databin.preprocess import preprocess
from mtdist.errors import DataError
from mtdist.logs import log_to
from mtdist.terminal import enable_progress_bars
from mtdist.text.tokenizer import Tokenizer


def run(arguments: list[str]) -> None:
    config = parse_flags(PreprocessConfig, "mtdist preprocess", arguments)
    log_to(sys.stderr)
    with enable_progress_bars(wanted=not config.progress.no_progress_bar):
        preprocess(config, partial(read_tokenizer, config))


def read_tokenizer(config: PreprocessConfig, path: Path) -> Tokenizer | None:
    """Return a checkpoint's tokenizer. For any other file, return None without importing torch."""
    if not (path.is_file() and is_checkpoint(path)):
        return None

    from mtdist.interop.loading import is_fairseq_file, load_checkpoint

    if not is_fairseq_file(path):
        return load_checkpoint(path, with_weights=False).tokenizer
    try:
        return load_checkpoint(path, languages=config.languages, with_weights=False).tokenizer
    except DataError as error:  # the message advises --data, which preprocess does not have
        cause = str(error).partition("\n")[0]
        raise DataError(
            f"{cause}\nGive its dict.LANG.txt files as --srcdict and --tgtdict."
        ) from None
