import sys

from mtdist.config.checkpoints import AverageConfig
from mtdist.config.flags import parse_flags
from mtdist.logs import log_to


def run(arguments: list[str]) -> None:
    config = parse_flags(AverageConfig, "mtdist average", arguments)
    log_to(sys.stdout)

    from mtdist.checkpoint.average import average

    average(config)
