import sys

from mtdist.config.decoding import GenerateConfig
from mtdist.config.flags import parse_flags
from mtdist.logs import log_to


def run(arguments: list[str]) -> None:
    config = parse_flags(GenerateConfig, "mtdist generate", arguments)
    log_to(sys.stderr)

    from mtdist.decoding.generate import generate

    for line in generate(config):
        print(line)
