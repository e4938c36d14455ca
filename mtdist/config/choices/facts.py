"""This module defines what the choices know about the corpus and the hardware."""

from typing import NamedTuple

from mtdist.config.options import Values


class CorpusSize(NamedTuple):
    """This tuple holds all that the choices know about the training text."""

    pairs: int = 100_000
    characters: int = 12_000_000
    """The number of characters on both sides."""
    alphabet: int = 100
    """The number of different characters, without the very rare ones."""
    has_spaces: bool = True
    """Whether spaces separate the words of every target language."""
    language_pairs: int = 1
    tokens: int = 2_000_000
    """The number of target tokens. It is known only once the tokenizer has been made."""
    tokens_per_epoch: int = 2_000_000
    """The number of target tokens in an epoch, after weights and temperature, with the noise."""


class Hardware(NamedTuple):
    """The choices use the number of ranks for the batch, and their speed for a time limit."""

    world_size: int = 1
    flops: float = 1e11
    has_gpus: bool = False


def drop_given(choices: Values, given: Values) -> Values:
    """Return the choices for the options that the user has not set."""
    return {name: value for name, value in choices.items() if name not in given}
