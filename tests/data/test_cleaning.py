"""These tests check which pairs are left out of training, and for which cause."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from mtdist.data.cleaning.spool import SideStats
from mtdist.data.cleaning.verdicts import MAX_CHARACTERS, Verdict, judge_pairs
from mtdist.errors import DataError
from tests.support.spooled import make_pairs, spool


def judge(folder, extra, languages="en-de", keeps_all=False):
    """Return the causes for `extra` pairs, which follow good ones that must all be kept."""
    good = list(dict.fromkeys(make_pairs(60, *languages.split("-"))))
    [verdicts] = judge_pairs([spool(folder, good + extra, languages)], keeps_all=keeps_all)
    assert not verdicts[: len(good)].any()
    return [Verdict(verdict).description for verdict in verdicts[len(good) :]]


def test_each_cause_is_named_and_the_switch_keeps_all_with_both_sides(tmp_path):
    causes = {
        ("dog", ""): "missing side",
        ("", ""): "missing side",
        ("a café", "ein Café"): "kept",
        ("a  cafe\u0301", "ein Café"): "duplicate",
        ("a café", "ein Kaffeehaus"): "kept",
        ("ein Café", "a café"): "kept",
        ("a" * MAX_CHARACTERS, "b" * MAX_CHARACTERS): "kept",
        ("a" * MAX_CHARACTERS, "b" * (MAX_CHARACTERS + 1)): "too long",
        ("a" * 2**16, "b" * 2**16): "too long",
        ("the dog sees you", "the dog sees you"): "untranslated",
        ("Yes.", "der hund sieht ein haus " * 3): "length ratio",
        ("the dog sees a house " * 3, "Ja."): "length ratio",
        ("GDPR", "Datenschutz-Grundverordnung"): "kept",
    }
    assert judge(tmp_path, list(causes)) == list(causes.values())
    kept = judge(tmp_path, list(causes), keeps_all=True)
    assert kept == ["missing side"] * 2 + ["kept"] * (len(causes) - 2)


def test_the_smaller_corpus_of_a_direction_keeps_a_shared_pair(tmp_path):
    pairs = make_pairs(40)
    corpora = [
        spool(tmp_path, pairs, name="large"),
        spool(tmp_path, pairs[10:30], name="small"),
        spool(tmp_path, pairs[:5], "en-fr", name="other"),
    ]
    large, small, other = judge_pairs(corpora, keeps_all=False)
    assert np.flatnonzero(large == Verdict.DUPLICATE).tolist() == list(range(10, 30))
    assert not np.concatenate([small, other]).any()


def test_a_corpus_that_is_named_twice_is_pointed_to_weights(tmp_path):
    corpora = [spool(tmp_path, make_pairs(5))] * 2
    with pytest.raises(DataError, match=r"named twice.*`weight`"):
        judge_pairs(corpora, keeps_all=False)
    assert not np.any(judge_pairs(corpora, keeps_all=True))


def test_text_that_is_rightly_the_same_on_both_sides_stays(tmp_path):
    same = [
        *("OK", "ok", "Water", "😀", "€1,234.56", "2011 Nissan Rogue", "IBM USA", "b o b"),
        *("Gone with the Wind", "Ludwig van Beethoven", "caramel macchiato", "you@the.house"),
        *("https://example.com/the/small/house", "www.good-morning.dog", "{the} {small} {dog}"),
    ]
    assert judge(tmp_path, [(text, text) for text in same]) == ["kept"] * len(same)


@pytest.mark.parametrize(
    ("languages", "text"),
    [
        ("en-de", "Thank you."),
        ("en-de", "Guten morgen!"),
        ("en-de", "Nobody translated these unknown words."),
        ("en-de", "THE DOG SEES A SMALL HOUSE"),
        ("en-zh", "今天的天气非常适合去公园散步。"),
    ],
)
def test_an_untranslated_copy_is_left_out(tmp_path, languages, text):
    assert judge(tmp_path, [(text, text)], languages) == ["untranslated"]


def test_copies_stay_between_languages_that_share_their_words(tmp_path):
    pairs = make_pairs(60, "en", "en")
    pairs[::2] = [(f"{source} colour", f"{target} color") for source, target in pairs[::2]]
    [verdicts] = judge_pairs([spool(tmp_path, pairs, "en_GB-en_US")], keeps_all=False)
    assert not verdicts.any()


@pytest.mark.parametrize("step", [1, -1])
def test_lengths_are_judged_by_the_ratio_of_the_scripts(tmp_path, step):
    url = "https://example.com/" + "long/" * 20
    extra = [("dog " * 25, "狗" * 20), ("dog " * 10, "狗" * 60), (f"see {url}", f"看{url}")]
    causes = judge(tmp_path, [pair[::step] for pair in extra], "-".join(["en", "zh"][::step]))
    assert causes == ["kept", "length ratio", "kept"]


@pytest.mark.parametrize("pairs", [[], [("", "")], [("OK", "OK")], [("dog", "Hund")]])
def test_a_corpus_may_have_next_to_nothing(tmp_path, pairs):
    [verdicts] = judge_pairs([spool(tmp_path, pairs)], keeps_all=False)
    assert verdicts.tolist() == [0 if all(pair) else Verdict.MISSING_SIDE for pair in pairs]


def test_cleaning_takes_a_few_bytes_for_each_pair(tmp_path):
    size, generator = 200_000, np.random.default_rng(0)
    source, target = (
        SideStats(generator.integers(2**64, size=size, dtype=np.uint64), np.full(size, 50, "u2"))
        for _ in range(2)
    )
    corpus = replace(spool(tmp_path, []), source=source, target=target)
    tracemalloc.start()
    try:
        judge_pairs([corpus], keeps_all=False)
        assert tracemalloc.get_traced_memory()[1] < 32 * size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("code", ["deu", "jpn", "tha", "amh"])
def test_professional_translations_survive(test_data, tmp_path, code):
    files = (next((test_data / "ntrex").glob(f"*.{name}.txt")) for name in ("eng", code))
    pairs = list(zip(*(file.read_text("utf-8").splitlines() for file in files), strict=True))
    [verdicts] = judge_pairs([spool(tmp_path, pairs, f"en-{code}")], keeps_all=False)
    assert np.count_nonzero(verdicts) <= 2


def test_chat_loses_only_its_duplicates(test_data, tmp_path):
    lines = (test_data / "chat" / "train.jsonl").read_bytes().splitlines()
    pairs = [tuple(json.loads(line)["translation"].values()) for line in lines]
    [verdicts] = judge_pairs([spool(tmp_path, pairs)], keeps_all=False)
    assert verdicts[verdicts != Verdict.KEPT].tolist() == [Verdict.DUPLICATE] * 2566
