import sys

from mtdist.config.flags import parse_flags
from mtdist.config.validate import ValidateConfig
from mtdist.logs import log_to


def run(arguments: list[str]) -> None:
    config = parse_flags(ValidateConfig, "mtdist validate", arguments)
    log_to(sys.stdout)

    from mtdist.training.validate import validate

    validate(config)
