"""These tests check that misaligned corpora are refused, and that odd but sound ones are not."""

import random
import re

import pytest
from pydantic import TypeAdapter

from mtdist.data.cleaning.alignment import require_aligned, require_unswapped
from mtdist.data.cleaning.profile import Profile
from mtdist.data.toy_language import write_toy_corpus
from mtdist.errors import DataError
from tests.support.spooled import make_pairs, spool

PAIRS = make_pairs(2000)
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))


def refuse(corpus, others=()):
    with pytest.raises(DataError, match="--no-alignment-check") as caught:
        require_aligned(corpus, others)
    return str(caught.value)


def swap(pairs):
    return [pair[::-1] for pair in pairs]


def add_noise(pairs, share):
    generator = random.Random(0)
    return [(s, generator.choice(TARGETS) if generator.random() < share else t) for s, t in pairs]


@pytest.mark.parametrize(
    ("size", "start", "lost"), [(40, 0, 1), (2000, 0, 1), (2000, 900, 3), (2000, 1700, 40)]
)
@pytest.mark.parametrize("side", ["source", "target"])
def test_a_shift_is_refused_with_its_start_and_its_distance(tmp_path, size, start, lost, side):
    sides = {"source": SOURCES[:size], "target": TARGETS[:size]}
    del sides[side][start : start + lost]
    message = refuse(spool(tmp_path, zip(*sides.values(), strict=False), first_row=101))
    assert abs(int(re.search(r"shifted from about row (\d+)", message)[1]) - 101 - start) <= 50
    assert re.search(f" {lost} rows? {'below' if side == 'source' else 'above'}", message)
    source, _, fitting = re.findall(r"row \d+, \w+: '(.*)'", message)[:3]
    assert any(s.startswith(source) and t.startswith(fitting) for s, t in PAIRS)


def test_sides_that_keep_drifting_apart_are_refused(tmp_path):
    targets = [target for number, target in enumerate(TARGETS) if number % 90 != 89]
    refuse(spool(tmp_path, zip(SOURCES, targets, strict=False)))


def test_unrelated_sides_are_refused(tmp_path):
    assert "unrelated" in refuse(spool(tmp_path, zip(sorted(SOURCES), TARGETS, strict=True)))


def make_word_list(longest_target):
    generator = random.Random(0)
    limits = (10, longest_target)
    return [tuple("x" * generator.randint(2, limit) for limit in limits) for _ in range(1000)]


SOUND = {
    "clean": PAIRS,
    "empty": [],
    "tiny": list(zip(SOURCES[:15], TARGETS[1:], strict=False)),
    "one pair repeated": PAIRS[:1] * 200,
    "sorted by source": sorted(PAIRS, key=lambda pair: len(pair[0])),
    "sorted by both": sorted(PAIRS, key=lambda pair: len(pair[0] + pair[1])),
    "one length": [(source[:40].ljust(40, "."), target) for source, target in PAIRS],
    "word list": make_word_list(12),
    "dictionary": make_word_list(90),
    "crawl": add_noise(PAIRS, 0.35),
    "one shifted document": list(
        zip(SOURCES, TARGETS[:500] + TARGETS[501:601] + TARGETS[600:], strict=True)
    ),
    "partly translated": [(s, t if n % 3 == 0 else "") for n, (s, t) in enumerate(PAIRS)],
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_corpus_passes(tmp_path, name):
    require_aligned(spool(tmp_path, SOUND[name]))


def test_the_toy_language_passes(tmp_path):
    write_toy_corpus(tmp_path, {"toy": 500})
    sides = ((tmp_path / f"toy.{code}").read_text().splitlines() for code in ("en", "xx"))
    require_aligned(spool(tmp_path, zip(*sides, strict=True), "en-xx"))


@pytest.mark.parametrize(
    ("text", "languages"),
    [
        ("en-ru", "en-ru"),
        ("en-ru", "en-sr"),
        ("en-zh", "eng_Latn-zho_Hant"),
        ("ja-zh", "ja-zh_CN"),
        ("ru-ja", "rus-jpn"),
    ],
)
def test_scripts_show_swapped_sides(tmp_path, text, languages):
    pairs = make_pairs(10, *text.split("-"))
    require_aligned(spool(tmp_path, pairs, languages))
    assert "swapped: by their scripts" in refuse(spool(tmp_path, swap(pairs), languages))


@pytest.mark.parametrize(
    ("text", "languages"),
    [
        *(("ru-en", codes) for codes in ("src-tgt", "en-xx", "a-b", "source-target", "sr-uz")),
        ("en-de", "en-sr"),
        ("en-de", "en-hi"),  # Hindi in Latin letters
        ("de-ru", "kk-ru"),
        ("de-en", "de_Latf-en_Qaaa"),
    ],
)
def test_scripts_that_prove_no_swap_pass(tmp_path, text, languages):
    require_aligned(spool(tmp_path, make_pairs(10, *text.split("-")), languages))


@pytest.mark.parametrize("languages", ["en-de", "de-en", "en-fr"])
def test_other_corpora_show_swapped_sides(tmp_path, languages):
    other = spool(tmp_path, PAIRS[:100], name="news")
    pairs = make_pairs(30, *languages.split("-"), seed=1)
    sound = spool(tmp_path, pairs, languages, name="sound")
    swapped = spool(tmp_path, swap(pairs), languages, name="chat")
    require_aligned(sound, [sound, other])
    assert re.search(r"chat .* news .* swapped", refuse(swapped, [swapped, other]))
    require_aligned(other, [sound, swapped, other])  # the majority decides


def test_a_stored_profile_shows_a_swapped_validation_set(tmp_path):
    training, adapter = spool(tmp_path, PAIRS[:100]), TypeAdapter(Profile)
    known = [(training.origin, adapter.validate_json(adapter.dump_json(training.profile)))]
    require_unswapped(training.origin, [(1, s, t) for s, t in PAIRS[100:120]], known)
    with pytest.raises(DataError, match="swapped"):
        require_unswapped(training.origin, [(1, t, s) for s, t in PAIRS[100:120]], known)


def test_examples_are_short_and_cannot_control_a_terminal(tmp_path):
    message = refuse(spool(tmp_path, [("\x1b[2J\u202e" + "собака " * 500, "dog\x9b")], "en-ru"))
    assert all(line.isprintable() and len(line) < 150 for line in message.split("\n"))
    assert r"row 1, en: '\x1b[2J\u202e" in message


@pytest.mark.parametrize("code", ["deu", "jpn", "tha", "amh"])
def test_real_translations_pass_until_they_are_shifted_or_swapped(test_data, tmp_path, code):
    files = (next((test_data / "ntrex").glob(f"*.{name}.txt")) for name in ("eng", code))
    sources, targets = (file.read_text("utf-8").splitlines()[:400] for file in files)
    pairs, languages = list(zip(sources, targets, strict=True)), f"en-{code}"
    sound = spool(tmp_path, pairs[:200], languages, name="sound")
    require_aligned(sound)
    assert "shifted" in refuse(spool(tmp_path, zip(sources, targets[1:], strict=False), languages))
    assert "swapped" in refuse(spool(tmp_path, swap(pairs[200:]), languages), [sound])
