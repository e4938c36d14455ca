"""This module applies the table of fairseq's flags to the values given to one command."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from mtdist.config.commands.average import AverageConfig
from mtdist.config.commands.generate import GenerateConfig
from mtdist.config.commands.interactive import InteractiveConfig
from mtdist.config.commands.preprocess import PreprocessConfig
from mtdist.config.commands.score import ScoreConfig
from mtdist.config.commands.train import TrainConfig
from mtdist.config.commands.translate import TranslateConfig, TranslatorConfig
from mtdist.config.commands.validate import ValidateConfig
from mtdist.config.fairseq.table import (
    FEWER_CHOICES,
    RULES,
    Command,
    Ignored,
    Refused,
    Rewritten,
    Rule,
)
from mtdist.config.options import (
    Values,
    collect_options,
    map_spellings_to_names,
    parse_bool,
    suggest_nearest,
    to_flag,
    to_option_name,
)
from mtdist.errors import ConfigError

_COMMANDS: dict[type, Command] = {
    PreprocessConfig: Command.PREPROCESS,
    TrainConfig: Command.TRAIN,
    ValidateConfig: Command.VALIDATE,
    GenerateConfig: Command.GENERATE,
    InteractiveConfig: Command.INTERACTIVE,
    TranslateConfig: Command.INTERACTIVE,
    TranslatorConfig: Command.INTERACTIVE,
    ScoreConfig: Command.SCORE,
    AverageConfig: Command.AVERAGE,
}
_HARMLESS = Ignored(Command(0), "", "it is what mtdist does anyway")


class FlagRule(NamedTuple):
    """A `FlagRule` is the part of a rule that concerns one flag, such as `task!=translation`."""

    flag: str
    operator: str
    """The operator is "=", "!=", or "" for a switch."""
    patterns: list[str]
    rule: Rule

    @property
    def is_switch(self) -> bool:
        return not self.operator

    @property
    def may_be_bare(self) -> bool:
        return self.patterns == ["?"]

    @property
    def covers_every_value(self) -> bool:
        return self.operator != "=" or self.patterns in (["*"], ["?"])

    def match(self, value: object) -> Rule | None:
        """Return the rule that applies when the flag has this value, if any does."""
        if self.is_switch:
            is_turned_off = not isinstance(self.rule, Ignored) and not parse_bool(self.flag, value)
            return _HARMLESS if is_turned_off else self.rule
        matches = any(_matches_pattern(str(value), pattern) for pattern in self.patterns)
        if self.operator == "!=":
            return _HARMLESS if matches else self.rule
        return self.rule if matches or self.may_be_bare else None


class FairseqRules:
    """This class holds the rules for one command. A command that fairseq lacks has none."""

    def __init__(self, config_type: type) -> None:
        self.command = _COMMANDS.get(config_type, Command(0))
        self._options, self._names = (
            collect_options(config_type),
            map_spellings_to_names(config_type),
        )
        own_names = {*self._names, *(v for o in self._options.values() for v in o.flag.shorthands)}
        self._flag_rules: dict[str, list[FlagRule]] = {}
        self.fairseq_only: dict[str, FlagRule] = {}
        """The flags that fairseq has and mtdist does not, by name."""
        for flag_rule in _split_rules(self.command):
            if (name := to_option_name(flag_rule.flag)) not in own_names:
                self.fairseq_only.setdefault(name, flag_rule)
            elif flag_rule.covers_every_value:
                continue
            self._flag_rules.setdefault(name, []).append(flag_rule)

    def refuse_unsupported(self, *sources: Mapping[str, Any]) -> None:
        """Raise one error for all unsupported flags. Later sources override earlier ones."""
        values = {
            self._names.get(to_option_name(key), to_option_name(key)): value
            for source in sources
            for key, value in source.items()
        }
        refusals = [
            f"{_format_flag(name, value)} is not supported: {reason}"
            for name, value in values.items()
            if value is not None and (reason := self._explain_refusal(name, value))
        ]
        if refusals:
            raise ConfigError("\n".join(refusals))

    def rewrite(self, values: Values) -> tuple[Values, list[str]]:
        """Return `values` in terms of mtdist's options, and notes on what was ignored or renamed.

        If two values map to the same option, the later one counts.
        """
        result, notes = {}, []
        rules = {n: None if v is None else self._find_rule(n, v) for n, v in values.items()}
        used = {to_option_name(r.value_flag) for r in rules.values() if isinstance(r, Rewritten)}
        for name, value in values.items():
            if name in used:
                continue
            if isinstance(rule := rules[name], Rewritten):
                flag, _, fixed = rule.to.partition("=")
                sources = map(to_option_name, (flag, rule.value_flag) if rule.value_flag else ())
                fixed = next((str(values[n]) for n in sources if values.get(n) is not None), fixed)
                result[to_option_name(flag)] = fixed or value
                if rule.reason:
                    meaning = _format_flag(to_option_name(flag), fixed or value)
                    notes.append(f"{_format_flag(name, value)} means {meaning}: {rule.reason}.")
            elif rule:
                notes.append(f"{_format_flag(name, value)} has no effect: {rule.reason}.")
                result[name] = value if name in self.fairseq_only else None
            else:
                result[name] = value
        return result, notes

    def _find_rule(self, name: str, value: object) -> Rule | None:
        matches = (flag_rule.match(value) for flag_rule in self._flag_rules.get(name, ()))
        return next(filter(None, matches), None)

    def _explain_refusal(self, name: str, value: object) -> str | None:
        if rule := self._find_rule(name, value):
            return f"{rule.reason}." if isinstance(rule, Refused) else None
        if self.command and name in FEWER_CHOICES and name in self._options:
            choices = self._options[name].choices
            if value not in choices:
                advice = suggest_nearest(str(value), choices) or f" {FEWER_CHOICES[name]}"
                return f"mtdist has only {', '.join(choices)}.{advice}".rstrip()
        return None


def _format_flag(name: str, value: object) -> str:
    """Return the flag and its value as a user would type them."""
    text = " ".join(str(value).split())
    return to_flag(name) if text.lower() in ("true", "") else f"{to_flag(name)} {text}"


def _split_rules(command: Command) -> Iterator[FlagRule]:
    for rule in RULES:
        for word in rule.flags.split() if rule.commands & command else ():
            name, operator, values = re.split("(!?=|$)", word, maxsplit=1)
            yield FlagRule(f"--{name}", operator, values.split("|"), rule)


def _matches_pattern(value: str, pattern: str) -> bool:
    try:
        return float(value) == float(pattern)
    except ValueError:
        return fnmatchcase(value, pattern)
