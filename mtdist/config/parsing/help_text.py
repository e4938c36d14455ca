"""This module writes the help for options, which `--help` and the options page both show."""

import ast
import functools
import inspect
import itertools
import sys
from collections.abc import Iterable
from typing import Any, get_args

from mtdist.config.options import Option, collect_options, to_flag

_PLACEHOLDERS = {"int": "N", "float": "X", "Path": "PATH", "CorpusEntry": "PATH", "dict": "JSON"}


def format_usage(config_type: type, command: str) -> str:
    """Return the shortest command line, which has the positional and the required options."""
    options = collect_options(config_type).values()
    words = [command]
    for option in options:
        if option.flag.positional:
            word = option.name.upper() + "..." * option.flag.several
            words.append(word if option.field.is_required() else f"[{word}]")
    for option in options:
        if option.field.is_required() and not option.flag.positional:
            words += [to_flag(option.name), choose_placeholder(option)]
    return " ".join([*words, "[flags]"])


def group_by_heading(config_type: type) -> dict[str, list[Option]]:
    """Return the options that users see, by heading. The command's own come first, under ""."""
    groups: dict[str, list[Option]] = {"": []}
    for option in collect_options(config_type).values():
        if not option.flag.hidden:
            heading = "" if option.section is config_type else _split_docstring(option.section)[0]
            groups.setdefault(heading, []).append(option)
    return groups


def introduce_group(options: Iterable[Option]) -> str:
    """Return the text that follows the heading in the docstrings of these options' sections."""
    sections = dict.fromkeys(option.section for option in options)
    return " ".join(filter(None, (_split_docstring(section)[1] for section in sections)))


def describe_option(option: Option) -> str:
    """Return an option's help text, with its choices and its default unless the text gives them."""
    text = f"{read_help(option)} {option.note}".strip()
    if not all(choice in text for choice in option.choices):
        text += f" One of: {', '.join(option.choices)}."
    default = None if option.field.is_required() or option.is_switch else option.field.default
    if default is not None and "Default:" not in text:
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        text += f" Default: {shown}."
    return text


def describe_shorthand(option: Option, value: str) -> str:
    return f"The same as {to_flag(option.name)} {value}."


def choose_placeholder(option: Option) -> str:
    """Return the word that stands for the option's value, such as N for an integer."""
    names = _list_type_names(option.field.annotation)
    return next((_PLACEHOLDERS[name] for name in names if name in _PLACEHOLDERS), "VALUE")


def read_help(option: Option) -> str:
    """Return the docstring under the option's field, as one line."""
    return _read_field_docstrings(option.section).get(option.name, "")


def _list_type_names(annotation: Any) -> list[str]:
    inner = (name for part in get_args(annotation) for name in _list_type_names(part))
    return [getattr(annotation, "__name__", ""), *inner]


def _split_docstring(section: type) -> tuple[str, str]:
    heading, _, introduction = (section.__doc__ or "").partition("\n")
    return heading.rstrip("."), " ".join(introduction.split())


@functools.cache
def _read_field_docstrings(section: type) -> dict[str, str]:
    # pydantic can read these too, but it would parse the source at every start.
    statements = _parse_classes(section.__module__)[section.__name__].body
    docstrings = {}
    for pair in itertools.pairwise(statements):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings


@functools.cache
def _parse_classes(module: str) -> dict[str, ast.ClassDef]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
