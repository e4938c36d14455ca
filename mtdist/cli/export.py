"""This module runs `mtdist export`."""

import sys

from mtdist.config.commands.export import ExportConfig
from mtdist.config.parsing.flags import parse_flags
from mtdist.logs import log_to


def run(arguments: list[str]) -> None:
    config = parse_flags(ExportConfig, "mtdist export", arguments)
    log_to(sys.stderr)

    from mtdist.interop.export import write_export

    print(write_export(config))
