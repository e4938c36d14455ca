"""Prints the flags of real fairseq's parsers. Run it with fairseq's own Python:

    .venv-fairseq/bin/python tests/fairseq/list_flags.py > tests/config/fairseq_flags.jsonl

Each line is a flag: its spellings, the kind of value that it takes, its default, and the commands
that have it. `choices` and `bare` (the value when none is given) appear where they apply.
"""

import argparse
import json

from fairseq import options
from fairseq.registry import REGISTRIES
from fairseq_cli import score

SCHEDULERS = ("fixed", "inverse_sqrt", "cosine", "polynomial_decay", "reduce_lr_on_plateau")
PARSERS = {
    "train": options.get_training_parser,
    "generate": options.get_generation_parser,
    "interactive": options.get_interactive_generation_parser,
    "validate": options.get_validation_parser,
}
# A parser gains the flags of whatever its command line chooses.
CHOICES = [
    ["--optimizer", "adam", "--criterion", "label_smoothed_cross_entropy"],
    *(["--lr-scheduler", name] for name in SCHEDULERS),
    *(
        [f"--{kind}", name]
        for kind in ("scoring", "tokenizer", "bpe")
        for name in sorted(REGISTRIES[kind]["registry"])
    ),
]


def parsers():
    """Each parser with its command, and the values that it gives when no flag is set."""
    yield "preprocess", options.get_preprocessing_parser(), {}
    yield "score", score.get_parser(), {}
    for command, make in PARSERS.items():
        for choice in CHOICES:
            parser = make()
            parser.error = lambda message: None  # a choice may have required flags
            arch = ["--arch", "transformer"] if command == "train" else []
            values = options.parse_args_and_arch(
                parser, ["DATA", "--task", "translation", *arch, *choice]
            )
            yield command, parser, vars(values)


def describe(action, values):
    default = values.get(action.dest) if action.default is argparse.SUPPRESS else action.default
    facts = {"flags": action.option_strings, "takes": kind_of_value(action), "default": default}
    if action.nargs == "?":
        facts["bare"] = action.const
    if action.choices:
        facts["choices"] = sorted(action.choices)
    return facts


def kind_of_value(action):
    if action.nargs == 0:
        return "nothing"
    if action.type in (int, float):
        return action.type.__name__
    return "list" if getattr(action.type, "__name__", "") == "<lambda>" else "text"


def main():
    commands = {}
    for command, parser, values in parsers():
        for action in parser._actions:
            if action.option_strings and action.dest != "help":
                facts = json.dumps(describe(action, values), default=str)
                commands.setdefault(facts, set()).add(command)
    for facts in sorted(commands):
        print(json.dumps(json.loads(facts) | {"commands": sorted(commands[facts])}))


if __name__ == "__main__":
    main()
