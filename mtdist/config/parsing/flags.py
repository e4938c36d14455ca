"""This module parses a command line with an argparse parser that is derived from a config."""

import argparse
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from mtdist.config.fairseq.rules import FairseqRules, FlagRule
from mtdist.config.options import (
    Option,
    Values,
    collect_options,
    suggest_nearest,
    to_flag,
    to_option_name,
)
from mtdist.config.parsing import help_text
from mtdist.config.parsing.resolve import build_and_log_notes, merge_sources
from mtdist.config.parsing.spelling import KnownFlags
from mtdist.errors import ConfigError

T = TypeVar("T")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}\nSee '{self.prog} --help'.")


def parse_flags(config_type: type[T], command: str, arguments: Sequence[str]) -> T:
    """Return the config that `arguments` describe. Help and errors call the program `command`."""
    options, rules = collect_options(config_type).values(), FairseqRules(config_type)
    known, notes = _collect_known_flags(options, rules.fairseq_only.values()), list[str]()
    if rules.command:
        arguments, notes = known.expand_abbreviations(arguments)
    arguments = known.attach_values(arguments)
    # argparse has no `--switch=false`, which is how a flag overrides a config file's `true`.
    assigned = [a for a in arguments if "=" in a and a.partition("=")[0] in known.switches]

    parser = _build_parser(config_type, command, rules.fairseq_only.values())
    parsed, unknown = parser.parse_known_args([a for a in arguments if a not in assigned])
    flags = vars(parsed)
    files = flags.pop("config", [])
    flags |= {
        to_option_name(flag): value for flag, _, value in (a.partition("=") for a in assigned)
    }
    _assign_positional(options, flags)

    # What is unsupported comes first, since it explains why the rest of a recipe is unknown.
    values, fairseq_notes = merge_sources(config_type, files, flags)
    if unknown:
        parser.error(_describe_unknown(unknown, options, known))
    return build_and_log_notes(config_type, values, notes + fairseq_notes)


def _assign_positional(options: Collection[Option], flags: Values) -> None:
    """Store the positional argument in `flags` under the name of its option."""
    name = next((option.name for option in options if option.flag.positional), None)
    if name and "positional" in flags:
        flags[name] = flags.pop("positional")
        if any(option.name == "corpora" for option in options):
            paths = flags[name]  # they replace both options, wherever else those are set
            flags[name], flags["corpora"] = (paths[0], None) if len(paths) == 1 else (None, paths)
    for option in options:
        # In `--remove-bpe data-bin`, argparse takes the positional argument for the flag's value.
        value = flags.get(option.name)
        if name and name not in flags and option.flag.bare and value and _looks_like_path(value):
            flags[name], flags[option.name] = value, option.flag.bare


def _looks_like_path(text: str) -> bool:
    return text != "sentencepiece" and ("/" in text or os.path.lexists(text.partition(":")[0]))


def _describe_unknown(unknown: list[str], options: Iterable[Option], known: KnownFlags) -> str:
    flag = next((a for a in unknown if a.startswith("-")), "").partition("=")[0]
    if not flag:
        return f"Unexpected argument '{unknown[0]}'."
    if len(candidates := known.complete(flag)) > 1:
        return f"{flag} could be {' or '.join(candidates)}."
    spellings = [spelling for option in options for spelling in option.spellings]
    return f"Unknown flag {flag}.{suggest_nearest(flag, spellings)}"


def _collect_known_flags(options: Iterable[Option], fairseq_only: Iterable[FlagRule]) -> KnownFlags:
    switches, with_value, others = set[str](), {"--config"}, {"-h", "--help"}
    for option in options:
        (switches if option.is_switch else with_value).update(option.spellings)
        others.update(map(to_flag, option.flag.shorthands))
    for rule in fairseq_only:
        (switches if rule.is_switch else with_value).add(rule.flag)
    return KnownFlags(switches, with_value, others)


def _build_parser(config_type: type, command: str, fairseq_only: Iterable[FlagRule]) -> _Parser:
    parser = _Parser(
        prog=command,
        usage=help_text.format_usage(config_type, command),
        description=config_type.__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # `KnownFlags` expands abbreviations, with a note on each
    )
    parser.add_argument(
        "--config",
        action="append",
        type=Path,
        metavar="FILE",
        help="A YAML file whose keys are flag names, or the name of one of mtdist's recipes. It "
        "can be repeated. Later files override earlier ones, and flags override all files.",
    )
    for option in collect_options(config_type).values():
        if option.flag.positional:
            is_list = option.flag.several or "corpora" in collect_options(config_type)
            count = "*" if is_list else "?"
            parser.add_argument("positional", nargs=count, help=argparse.SUPPRESS)
        if option.flag.hidden:
            _add_option(parser, option, argparse.SUPPRESS)
    for heading, options in help_text.group_by_heading(config_type).items():
        introduction = help_text.introduce_group(options) or None
        group = parser.add_argument_group(heading, introduction) if heading else parser
        for option in options:
            _add_option(group, option, help_text.describe_option(option).replace("%", "%%"))
    for rule in fairseq_only:
        settings: dict[str, Any] = {"nargs": "?", "const": True} if rule.may_be_bare else {}
        action = "store_true" if rule.is_switch else "store"
        parser.add_argument(rule.flag, action=action, help=argparse.SUPPRESS, **settings)
    return parser


def _add_option(group: argparse._ActionsContainer, option: Option, description: str) -> None:
    settings: dict[str, Any] = {"metavar": help_text.choose_placeholder(option)}
    if option.is_switch:
        settings = {"action": "store_true"}
    elif option.flag.bare is not None:
        settings |= {"nargs": "?", "const": option.flag.bare}
    elif option.flag.several:
        settings |= {"nargs": "+", "action": "extend"}
    elif option.flag.repeatable:
        settings |= {"action": "append"}
    group.add_argument(*option.spellings, dest=option.name, help=description, **settings)
    for value in option.flag.shorthands:
        same = help_text.describe_shorthand(option, value)
        group.add_argument(
            to_flag(value), dest=option.name, action="store_const", const=value, help=same
        )
