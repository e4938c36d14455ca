import sys

from mtdist.config.flags import parse_flags
from mtdist.config.score import ScoreConfig
from mtdist.logs import log_to


def run(arguments: list[str]) -> None:
    config = parse_flags(ScoreConfig, "mtdist score", arguments)
    log_to(sys.stderr)

    from mtdist.decoding.score_files import score_files

    for line in score_files(config):
        print(line)
