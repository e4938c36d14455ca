import json
from functools import cache

import pytest

from tests.support.pretrained import write_tiny_model


@pytest.fixture(scope="session")
def tiny_model(toy_text, tmp_path_factory):
    """Return a function that gives the folder of a family's model. No test may change it."""
    folder = tmp_path_factory.mktemp("pretrained")
    return cache(lambda family: write_tiny_model(family, folder / family, toy_text))


@pytest.fixture(scope="session")
def toy_pairs(toy_text):
    sides = ((toy_text / f"train.{code}").read_text().splitlines() for code in ("en", "xx"))
    return list(zip(*sides, strict=True))


@pytest.fixture(scope="session")
def corpus(toy_pairs, tmp_path_factory):
    """Return a corpus whose `de`, `fr` and `qq` are the toy language. Only `qq` needs an ŝ."""
    path = tmp_path_factory.mktemp("corpus") / "toy.jsonl"
    rows = ({"en": s, "de": t, "fr": t[::-1], "qq": t.replace("s", "ŝ")} for s, t in toy_pairs)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
