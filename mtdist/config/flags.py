"""The command line, derived from a config's options."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from mtdist.config.options import Option, flag_name, options_of, suggestion
from mtdist.config.resolve import resolve
from mtdist.errors import ConfigError

T = TypeVar("T")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}\nSee '{self.prog} --help'.")


def parse_flags(config_type: type[T], command: str, arguments: Sequence[str]) -> T:
    options = options_of(config_type)
    # argparse has no `--switch=false`, which is how a flag overrides a config file's `true`.
    switches = {flag_name(name): name for name, option in options.items() if option.is_switch}
    assigned = [a for a in arguments if "=" in a and a.partition("=")[0] in switches]

    parser = _parser(config_type, command)
    parsed, unknown = parser.parse_known_args([a for a in arguments if a not in assigned])
    if unknown:
        flag = next((a for a in unknown if a.startswith("-")), "").partition("=")[0]
        if not flag:
            parser.error(f"Unexpected argument '{unknown[0]}'.")
        known = [spelling for option in options.values() for spelling in _spellings(option)]
        parser.error(f"Unknown flag {flag}.{suggestion(flag, known)}")

    values = vars(parsed)
    files = values.pop("config", [])
    values |= {switches[flag]: value for flag, _, value in (a.partition("=") for a in assigned)}
    if "positional" in values:
        name = next(name for name, option in options.items() if option.flag.positional)
        values[name] = values.pop("positional")
    return resolve(config_type, files, values)


def _parser(config_type: type, command: str) -> _Parser:
    options = options_of(config_type).values()
    positional = next((option for option in options if option.flag.positional), None)
    parser = _Parser(
        prog=command,
        usage=f"{command} {positional.name.upper() + ' ' if positional else ''}[flags]",
        description=config_type.__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    if positional:
        parser.add_argument("positional", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument(
        "--config",
        action="append",
        type=Path,
        metavar="FILE",
        help="YAML whose keys are flag names. Repeatable; later files and flags override it.",
    )
    groups = {
        section: parser if section is config_type else parser.add_argument_group(_title(section))
        for section in dict.fromkeys(option.section for option in options)
    }
    for option in options:
        group = groups[option.section]
        group.add_argument(*_spellings(option), dest=option.name, **_behaviour(option))
        for value in option.flag.shorthands:
            same = f"The same as {flag_name(option.name)} {value}."
            group.add_argument(
                flag_name(value), dest=option.name, action="store_const", const=value, help=same
            )
    return parser


def _spellings(option: Option) -> list[str]:
    return [flag_name(option.name), *option.flag.aliases]


def _title(section: type) -> str:
    return (section.__doc__ or "").splitlines()[0].rstrip(".")


def _behaviour(option: Option) -> dict[str, Any]:
    text = option.help.replace("%", "%%")
    if option.is_switch:
        return {"action": "store_true", "help": text}
    if get_origin(option.field.annotation) is Literal:
        text += f" One of: {', '.join(get_args(option.field.annotation))}."
    default = None if option.field.is_required() else option.field.default
    if default is not None:
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        text += f" Default: {shown}."
    behaviour = {"metavar": "X", "help": text}
    if option.flag.bare is not None:
        return behaviour | {"nargs": "?", "const": option.flag.bare}
    return behaviour | ({"nargs": "+"} if option.flag.several else {})
