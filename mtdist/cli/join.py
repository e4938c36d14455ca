import sys

from mtdist.config.flags import parse_flags
from mtdist.config.join import JoinConfig
from mtdist.logs import log_to
from mtdist.training.join import join


def run(arguments: list[str]) -> None:
    config = parse_flags(JoinConfig, "mtdist join", arguments)
    log_to(sys.stdout)
    join(config)
