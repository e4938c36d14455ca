"""The cache builds an entry once, serves only whole ones, and does not grow for ever."""

import os
import stat
import time

import pytest

from mtdist import DataError
from mtdist.data.cache import UNUSED_DAYS, Cache, keep_in_use


def writing(text):
    return lambda folder: (folder / "file").write_text(text)


def make_old(path, days):
    os.utime(path, (time.time() - days * 86_400,) * 2)


def test_an_entry_is_built_once_for_each_key(tmp_path):
    first = Cache(tmp_path).get("kind", ["a"], writing("first"))
    assert Cache(tmp_path).get("kind", ["a"], writing("second")) == first
    assert (first / "file").read_text() == "first"
    assert (Cache(tmp_path).get("kind", ["b"], writing("other")) / "file").read_text() == "other"


def test_only_the_owner_can_reach_an_entry(tmp_path):
    entry = Cache(tmp_path).get("kind", 1, writing("private"))
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in (entry, entry.parent)} == {0o700}


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_text("")])
def test_a_damaged_entry_is_built_again(tmp_path, damage):
    damage(Cache(tmp_path).get("kind", 1, writing("first")) / "file")
    assert (Cache(tmp_path).get("kind", 1, writing("again")) / "file").read_text() == "again"


def test_an_interrupted_build_leaves_nothing(tmp_path):
    def interrupt(folder):
        writing("half")(folder)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Cache(tmp_path).get("kind", 1, interrupt)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_the_first_of_two_builders_wins(tmp_path):
    def build_slowly(folder):
        Cache(tmp_path).get("kind", 1, writing("quick"))
        writing("slow")(folder)

    entry = Cache(tmp_path).get("kind", 1, build_slowly)
    assert (entry / "file").read_text() == "quick"
    assert list(entry.parent.iterdir()) == [entry]


def test_pruning_deletes_only_what_is_unused(tmp_path):
    cache = Cache(tmp_path)
    old, recent, reused, running = (cache.get("kind", key, writing("x")) for key in range(4))
    keep_in_use(running, cache)
    (abandoned := old.parent / ".abandoned.partial").mkdir()
    with cache.make_scratch_folder() as busy:
        for path in (old, reused, running, abandoned, busy):
            make_old(path, UNUSED_DAYS + 1)
        make_old(recent, UNUSED_DAYS - 1)
        cache.get("kind", 2, writing("x"))
        cache.prune()
        assert set(old.parent.iterdir()) == {recent, reused, running, busy}


def test_a_folder_that_cannot_be_made_names_the_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="Choose another --cache-dir"):
        Cache(tmp_path / "file")
