"""This module runs `mtdist translate`, which passes a file or a stream through a `Translator`."""

from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

from mtdist.config.commands.translate import TranslateConfig
from mtdist.config.options import flatten
from mtdist.decoding.commands.buffers import iter_growing_sizes, locate_input, read_buffers
from mtdist.decoding.commands.output_files import open_line_writer, require_replaceable
from mtdist.decoding.models import list_model_files
from mtdist.decoding.translator import Translator
from mtdist.terminal import are_progress_bars_enabled, show_progress_bar
from mtdist.text.lines import clean_sentence, read_lines
from mtdist.text.stream import STANDARD_STREAM


def translate_file(config: TranslateConfig, config_files: Iterable[Path] = ()) -> None:
    """Translate --input into --output, which may replace none of the files that are read."""
    source, options = config.lines, config.translator
    inputs = list_model_files(config.path, options.dictionaries.data, options.decoding.tokenizer)
    require_replaceable(
        config.output, "--output", [locate_input(source.input), *inputs, *config_files]
    )
    translator = Translator(config.path, **flatten(options))
    languages = translator._choose_direction()
    is_countable = (
        are_progress_bars_enabled() and source.input != STANDARD_STREAM and source.input.is_file()
    )
    total = sum(1 for _ in read_lines(source.input, source.encoding)) if is_countable else None
    sizes = repeat(source.buffer_size) if source.buffer_size else iter_growing_sizes()
    with (
        open_line_writer(config.output) as write,
        show_progress_bar("translating", total) as advance,
    ):
        first_line = 1
        for buffer in read_buffers(source.input, source.encoding, sizes):
            for (best,) in translator._translate_in_order(
                buffer, languages, 1, first_line, advance
            ):
                write(clean_sentence(best.text))
            first_line += len(buffer)
