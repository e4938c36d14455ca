"""This module declares options as dataclass fields, and converts configs to and from flat dicts.

A config is a frozen dataclass whose fields are options or further sections. Option names are
unique across a config's sections, because flags and YAML keys have one flat namespace.

Commands share an option by holding or inheriting the section that declares it. Where one command
differs, `vary` adds to the option's spellings or help, `omit` removes its flag, and a subclass of
the section can give the field a narrower type or another default. For example:

    @vary("data", positional=True)         # `mtdist interactive DATA` means `--data DATA`
    @omit(required_batch_size_multiple=1)  # no such flag, and the field is always 1
    @section
    class InteractiveConfig(LabelledOutputConfig):
        dictionaries: DataConfig           # declares `data`
"""

import contextlib
import dataclasses
import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, dataclass_transform, get_args

import pydantic
from pydantic.fields import FieldInfo

from mtdist.errors import ConfigError

T = TypeVar("T")
Values = dict[str, Any]

_ANY_VALUE: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(Any)


@dataclasses.dataclass(frozen=True)
class Flag:
    """A `Flag` in a field's `Annotated` type says what the type and the default cannot."""

    aliases: tuple[str, ...] = ()
    """The option's other spellings, dashes included."""
    shorthands: tuple[str, ...] = ()
    """The values that are also switches of their own, as `--fp16` is for `--precision fp16`."""
    bare: str | None = None
    """The value that the option takes when its flag is given without one."""
    positional: bool = False
    """Whether the value may also be given as the command's positional argument."""
    several: bool = False
    """Whether the flag takes any number of values, with spaces between them."""
    repeatable: bool = False
    """Whether the flag may be given several times, with one value each."""
    per_node: bool = False
    """Whether the value may differ between the nodes of a run."""
    hidden: bool = False
    """Whether mtdist sets the option itself, only so that workers and `config.yaml` receive it."""


PER_NODE = Flag(per_node=True)


@dataclasses.dataclass(frozen=True)
class Option:
    """An `Option` describes one field of a config, as one command offers it."""

    name: str
    section: type
    """The class that declares the option, and so holds its help text."""
    field: FieldInfo
    flag: Flag
    note: str = ""
    """The sentences that this command adds to the help text."""

    @property
    def is_switch(self) -> bool:
        return self.field.annotation is bool

    @property
    def choices(self) -> list[str]:
        return _find_literals(self.field.annotation)

    @property
    def spellings(self) -> list[str]:
        """The option's flag and its aliases, dashes included."""
        return [to_flag(self.name), *self.flag.aliases]


class _Variation(NamedTuple):
    """This tuple holds the arguments of one `vary`, until `collect_options` applies them."""

    aliases: tuple[str, ...]
    positional: bool
    note: str

    def apply(self, option: Option) -> Option:
        flag = dataclasses.replace(
            option.flag,
            aliases=option.flag.aliases + self.aliases,
            positional=option.flag.positional or self.positional,
        )
        return dataclasses.replace(option, flag=flag, note=f"{option.note} {self.note}".strip())


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(dataclasses.field,)
)
def section(cls: type[T]) -> type[T]:
    """Make a validated, frozen dataclass of options.

    The docstring under each field is that option's help text. The first line of the class's
    docstring is a heading for users, and sections with the same heading are listed together.
    """
    rules = pydantic.ConfigDict(extra="forbid", validate_default=True, allow_inf_nan=False)
    return pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=rules)  # type: ignore[return-value]


def vary(
    name: str, *, aliases: tuple[str, ...] = (), positional: bool = False, note: str = ""
) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that changes the flag of an option that the class holds or inherits.

    The option gains `aliases`, becomes `positional`, or has `note` added to its help text.
    """
    return _record_on_class("__variations__", {name: _Variation(aliases, positional, note)})


def omit(*names: str, **fixed_values: object) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that removes options that the class holds or inherits.

    The fields remain. Those in `names` keep their defaults, and the others get `fixed_values`.
    """
    return _record_on_class("__omitted__", dict.fromkeys(names) | fixed_values)


def to_flag(name: str) -> str:
    """Return the flag of an option: `--max-tokens` for `max_tokens`."""
    return "--" + name.replace("_", "-")


def to_option_name(spelling: str) -> str:
    """Return a flag or YAML key as an identifier: `max_tokens` for `--max-tokens`."""
    return spelling.lstrip("-").replace("-", "_")


def parse_bool(key: str, value: object) -> bool:
    """Read the value of the switch `key`, which may be text such as `true` or `no`."""
    try:
        return pydantic.TypeAdapter(bool).validate_python(value)
    except pydantic.ValidationError:
        raise ConfigError(
            f"{to_flag(to_option_name(key))} {value}: should be true or false."
        ) from None


def collect_options(config_type: type) -> dict[str, Option]:
    """Return every option of a config and of its sections by name, in the order of declaration."""
    options = {}
    for name, field in _get_fields(config_type).items():
        if inner := _get_section_type(field):
            options.update(collect_options(inner))
        else:
            declarer = next(c for c in reversed(config_type.__mro__) if name in _get_fields(c))
            flags = (item for item in _get_fields(declarer)[name].metadata if type(item) is Flag)
            options[name] = Option(name, declarer, field, next(flags, Flag()))
    for name, variation in getattr(config_type, "__variations__", {}).items():
        options[name] = variation.apply(options[name])
    for name in getattr(config_type, "__omitted__", {}):
        del options[name]
    return options


def map_spellings_to_names(config_type: type) -> dict[str, str]:
    """Return the option name for each spelling, with spellings written as identifiers."""
    options = collect_options(config_type).values()
    return {
        to_option_name(spelling): option.name for option in options for spelling in option.spellings
    }


def normalize_keys(
    config_type: type, values: Mapping[str, Any], origin: str, extra_names: Collection[str] = ()
) -> Values:
    """Return `values` keyed by option name, whichever alias or shorthand each key uses.

    A key that is neither an option nor in `extra_names` is an error, which names `origin`.
    """
    options, names = collect_options(config_type), map_spellings_to_names(config_type)
    shorthands = {value: o.name for o in options.values() for value in o.flag.shorthands}
    normalized, keys_by_name = {}, dict[str, str]()
    for key, value in values.items():
        spelling = to_option_name(key)
        if spelling in names or spelling in extra_names:
            name = names.get(spelling, spelling)
        elif spelling not in shorthands:
            known = (name.replace("_", "-") for name in [*names, *shorthands])
            raise ConfigError(f"{origin}: unknown key '{key}'.{suggest_nearest(key, known)}")
        elif parse_bool(key, value):
            name, value = shorthands[spelling], spelling
        else:
            continue
        if keys_by_name.setdefault(name, key) != key:
            raise ConfigError(f"{origin}: '{keys_by_name[name]}' and '{key}' are the same option.")
        normalized[name] = value
    return normalized


def build(config_type: type[T], values: Mapping[str, Any]) -> T:
    """Validate flat `values` into a config. Values that name no option of it are ignored."""
    values = {**values, **getattr(config_type, "__omitted__", {})}
    arguments: Values = {}
    for name, field in _get_fields(config_type).items():
        if inner := _get_section_type(field):
            arguments[name] = build(inner, values)
        elif values.get(name) is not None:
            arguments[name] = values[name]
    try:
        config = config_type(**arguments)
    except pydantic.ValidationError as error:
        raise ConfigError("\n".join(_explain_error(e, values) for e in error.errors())) from None
    for name in arguments:
        _require_int64(name, getattr(config, name))
    return config


def parse_each(config_type: type, values: Mapping[str, Any]) -> Values:
    """Return the values that are valid on their own, in the types that `flatten` gives them."""
    parsed = {}
    for name, option in collect_options(config_type).items():
        if values.get(name) is not None:
            kind: Any = Annotated[option.field.annotation, *option.field.metadata, None]
            with contextlib.suppress(pydantic.ValidationError):  # `build` explains the error
                value = pydantic.TypeAdapter(kind).validate_python(values[name])
                _require_int64(name, value)
                parsed[name] = _ANY_VALUE.dump_python(value, mode="json")
    return {name: value for name, value in parsed.items() if value is not None}


def flatten(config: object) -> Values:
    """Return the flat values from which `build` makes `config`, in types that JSON can hold."""
    values = {}
    for name, field in _get_fields(type(config)).items():
        value = getattr(config, name)
        if _get_section_type(field):
            values.update(flatten(value))
        else:
            values[name] = _ANY_VALUE.dump_python(value, mode="json")
    omitted = getattr(config, "__omitted__", {})
    return {name: value for name, value in values.items() if name not in omitted}


def flatten_shared(config: object) -> Values:
    """Return the flat values that must be the same on every node of a run."""
    options = collect_options(type(config))
    return {name: v for name, v in flatten(config).items() if not options[name].flag.per_node}


def find_non_defaults(config: object) -> list[str]:
    """Return the names of the options that differ from their defaults, in a section of options."""
    fields = _get_fields(type(config))
    return [name for name, field in fields.items() if getattr(config, name) != field.default]


def suggest_nearest(word: str, known: Iterable[str]) -> str:
    """Return a space and a sentence that names the nearest known word, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def _record_on_class(attribute: str, entries: Values) -> Callable[[type[T]], type[T]]:
    def decorate(cls: type[T]) -> type[T]:
        setattr(cls, attribute, getattr(cls, attribute, {}) | entries)  # a base keeps its own dict
        return cls

    return decorate


def _get_fields(config_type: type) -> dict[str, FieldInfo]:
    return getattr(config_type, "__pydantic_fields__", {})


def _get_section_type(field: FieldInfo) -> type | None:
    """Return the class of a field that holds a section, or None for a field that is an option."""
    kind = field.annotation
    return kind if isinstance(kind, type) and dataclasses.is_dataclass(kind) else None


def _find_literals(annotation: object) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [word for part in get_args(annotation) for word in _find_literals(part)]


def _require_int64(name: str, value: object) -> None:
    """Refuse an integer that numpy and torch cannot hold."""
    for item in value if isinstance(value, tuple) else (value,):
        if isinstance(item, int) and item.bit_length() > 63:
            raise ConfigError(f"{to_flag(name)} is past the limit of 2^63 for a whole number.")


def _explain_error(error: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    """Turn one of pydantic's errors into a sentence that names the flag."""
    name = error["loc"][0]
    if name not in values or values[name] is None:
        return f"{to_flag(name)} is required."
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    match error["loc"]:
        case (_, int(index), str(key), *_):
            reason = "is no known key" if error["type"].startswith("unexpected") else reason
            return f"{to_flag(name)}, entry {index + 1}, '{key}': {reason}."
    return f"{to_flag(name)} {values[name]!r}: {reason}."
