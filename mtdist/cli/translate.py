import sys

from mtdist.config.decoding import TranslateConfig
from mtdist.config.flags import parse_flags
from mtdist.logs import log_to


def run(arguments: list[str]) -> None:
    config = parse_flags(TranslateConfig, "mtdist translate", arguments)
    log_to(sys.stderr)

    from mtdist.decoding.translator import translate_file

    translate_file(config)
