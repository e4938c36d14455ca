"""This module says how a model is asked for a direction, and which ones fine-tuning leaves it."""

from collections.abc import Sequence

from mtdist.text.tokenizer import LanguagePair

Directions = Sequence[LanguagePair]


def list_language_tags(language_pairs: Directions) -> dict[str, str]:
    """Return the tag that asks for each target language. With one target there are no tags."""
    targets = dict.fromkeys(pair.target for pair in language_pairs)
    return {target: f"<2{target}>" for target in targets} if len(targets) > 1 else {}


def are_swapped(known: Directions, trained: Directions) -> bool:
    """Return whether each of the `trained` directions is only the reverse of a `known` one."""
    return all(pair not in known and pair[::-1] in known for pair in trained)


def merge_directions(known: Directions, trained: Directions) -> list[LanguagePair]:
    """Return the directions of a model that has `known` ones, and is fine-tuned on `trained` ones.

    A model of one direction gives it up. A model of several keeps them, unless they would need
    tags that it has never read.
    """
    merged = sorted({*known, *trained})
    keeps_known = len(known) > 1 and (list_language_tags(known) or not list_language_tags(merged))
    return merged if keeps_known else list(trained)
