import sys
from contextlib import ExitStack

from mtdist.config.decoding import GenerateConfig
from mtdist.config.flags import parse_flags
from mtdist.logs import log_to


def run(arguments: list[str]) -> None:
    config = parse_flags(GenerateConfig, "mtdist generate", arguments)
    log_to(sys.stderr)

    from mtdist.decoding.generate import generate

    lines, output = generate(config), sys.stdout
    with ExitStack() as stack:
        if config.results_path:
            config.results_path.mkdir(parents=True, exist_ok=True)
            path = config.results_path / f"generate-{config.gen_subset}.txt"
            output = stack.enter_context(path.open("w", encoding="utf-8"))
        for line in lines:
            print(line, file=output, flush=True)  # a run that is killed keeps what it finished
