"""This module reads and writes config files, which are YAML mappings with flag names as keys."""

import codecs
import itertools
import json
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from mtdist.config.options import Values, collect_options, flatten
from mtdist.config.sections.corpora import PreparationConfig
from mtdist.errors import ConfigError

_MAX_BYTES = 2**20
_MAX_VALUES = 10_000


class _TextLoader(yaml.SafeLoader):
    """This loader leaves scalars as text, so that each option's type decides how to read them.

    YAML itself would read the language code `no` as False, and `5e-4` as a string.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        """Count the values first, since a few nested aliases can stand for billions."""
        pending = [node]
        for _ in range(_MAX_VALUES):
            if isinstance(current := pending.pop(), yaml.MappingNode):
                pending.extend(itertools.chain.from_iterable(current.value))
            elif isinstance(current, yaml.SequenceNode):
                pending.extend(current.value)
            if not pending:
                return super().construct_document(node)
        problem = f"with its aliases spelled out, it is past the limit of {_MAX_VALUES:,} values"
        raise yaml.MarkedYAMLError(problem=problem)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)
        except (ValueError, KeyError, AttributeError, TypeError, IndexError):
            problem = f"the value is no '{node.tag.rpartition(':')[2]}'; remove its tag"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key '{key.value}' is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def find_recipes() -> dict[str, Path]:
    """Return the config files that come with mtdist, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parents[1].glob("recipes/*.yaml"))}


def read_config_file(path: Path) -> Values:
    """Return the values in the file `path`, or if there is no such file, in the recipe so named."""
    if not os.path.isfile(path):  # noqa: PTH113
        path = find_recipes().get(str(path), path)
    try:
        document = yaml.load(_read_text(path), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise ConfigError(f"{path}{line}: {problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path} is not a YAML text file.") from None
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise ConfigError(f"{path} should hold 'flag-name: value' lines, such as 'lr: 5e-4'.")
    return {str(key): value for key, value in document.items()}


def dump_config(config: object) -> str:
    """Return YAML text that `--config` reads back as the same config."""
    of_this_start = collect_options(PreparationConfig)
    values = {n.replace("_", "-"): v for n, v in flatten(config).items() if n not in of_this_start}
    for key, value in values.items():
        # `_TextLoader` would read a mapping's numbers back as text, so write those as JSON.
        if isinstance(value, dict) and not all(isinstance(item, str) for item in value.values()):
            values[key] = json.dumps(value)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ConfigError(f"{path} is past the limit of 1 MiB for a config file.")
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # A byte order mark stands wherever two files were joined with `cat`.
        return content.decode("utf-16" if is_utf16 else "utf-8").replace("\ufeff", "")
    except OSError as error:
        hint = f" The recipes are {', '.join(find_recipes())}." if str(path) == path.stem else ""
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.{hint}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
