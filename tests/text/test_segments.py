from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtdist.config.sections.decoding import SearchConfig
from mtdist.text.raw.case import write_capitals
from mtdist.text.raw.segments import LineSegmenter, compute_segment_limit
from tests.support.copying import EN_DE, EN_FR, make_tokenizer
from tests.support.subwords import pipeline_of

TWO_READ = ["The dog runs.", "The cat runs."]
TWO = " ".join(TWO_READ)


def read_and_copy(line, tokenizer=None, max_tokens=100, splits=True):
    """Return what a model reads of a line, and the translation if that model copies its input."""
    tokenizer = tokenizer or make_tokenizer()
    segmented = LineSegmenter(tokenizer, EN_DE, max_tokens, splits).segment([line])
    sources = [segment.source for segment in segmented.segments]
    assert not splits or all(len(ids) <= max_tokens for ids in sources)
    read = [tokenizer.decode(ids, side="source") for ids in sources]
    return read, *segmented.join(sources)


@pytest.mark.parametrize(
    ("line", "read"),
    [
        ("", []),
        (TWO, TWO_READ),
        ("See https://a.com/A.B?c. The dog pays $5.", ["See <span1>.", "The dog pays <span1>."]),
        ("😀 The dog runs 🎉🎉", ["The dog runs"]),
        ("1. The dog runs. 2) 😀 The cat runs.", ["The dog runs.", "The cat runs."]),
        ("The dog runs! https://a.com", ["The dog runs!"]),
        ("https://a.com 😀, 12", []),
        ("The dog pays $1, $2, $3 and $4.", ["The dog pays <span1> and <span2>."]),
        ("THE DOG WRITES TO Ann@b.de IN BERLIN.", ["The dog writes to <span1> in Berlin."]),
        ("THE STRASSE", ["The Straße"]),
        ("OK", ["OK"]),
        ("__init__ runs. The cat runs.", ["__init__ runs.", "The cat runs."]),
        ("The NASA dog", ["The NASA dog"]),
    ],
)
def test_what_the_model_reads(line, read):
    assert read_and_copy(line) == (read, line)


@pytest.mark.parametrize(
    ("line", "read"),
    [
        ("The Dog Runs With Quincy In The Street", "The dog runs with Quincy in the street"),
        ("The dog RUNS to the HOUSE", "The dog runs to the house"),
        ("The dog\u2019s “house”", 'The dog\'s "house"'),
    ],
)
def test_odd_spellings_are_made_plain(line, read):
    assert read_and_copy(line) == ([read], read)


def test_capitals_follow_the_target_language():
    assert write_capitals("iki <unk>", "tr") == "İKİ <unk>"


def test_a_model_without_placeholders_reads_whole_spans_and_folded_capitals():
    line = "THE DOG RUNS TO https://a.com/B.C?d WITH THE MAN. The cat runs."
    read = ["The dog runs to https://a.com/B.C?d with the man.", "The cat runs."]
    assert read_and_copy(line, make_tokenizer(is_from_text=False)) == (read, line)


@pytest.mark.parametrize(
    ("line", "read", "translation"),
    [
        ("😀 The dog runs 🎉", ["The dog runs"], "😀 The dog runs 🎉"),
        ("The dog 😀 runs. The cat runs.", TWO_READ, "The dog runs. 😀 The cat runs."),
        ("The dog😀runs 🎉.", ["The dog runs."], "The dog runs. 😀 🎉"),
        ("The dog © runs", ["The dog <unk> runs"], "The dog <unk> runs"),
        ("😀", [], "😀"),
    ],
)
def test_emoji_pass_by_a_model_that_cannot_read_them(line, read, translation):
    assert read_and_copy(line, make_tokenizer(is_from_text=False)) == (read, translation)


@pytest.mark.parametrize("splits", [True, False])
def test_more_spans_than_placeholders(splits):
    line = " and ".join(f"${number}" for number in range(15))
    read, translation = read_and_copy(line, splits=splits)
    assert translation == line
    assert len(read) > 2 if splits else len(read) == 1


def test_whole_lines_go_to_a_model_of_paragraphs_as_far_as_they_fit():
    tokenizer = make_tokenizer().with_paragraphs(True)
    assert read_and_copy(TWO, tokenizer)[0] == [TWO]
    assert read_and_copy(f"{TWO} {TWO}", tokenizer, max_tokens=12)[0] == [TWO, TWO]


def test_only_raw_text_is_split():
    tokenizer = make_tokenizer()
    in_pieces = tokenizer.format_tokens(tokenizer.encode([TWO])[0])
    assert read_and_copy(in_pieces)[0] == read_and_copy(TWO, splits=False)[0] == [TWO]
    of_words = tokenizer.map_sides(lambda side: replace(side, subwords=None))
    assert len(read_and_copy(TWO, of_words)[0]) == 1


@pytest.mark.parametrize("tag", ["<2de>", "[BT]", "medical"])
def test_a_leading_tag_is_repeated(tag):
    plain = make_tokenizer(is_from_text=False)
    tokenizer = plain.map_sides(lambda side: pipeline_of(side.subwords, "[BT]", "medical"))
    read, _ = read_and_copy(f"{tag} {TWO}", tokenizer)
    assert read == [f"{tag} The dog runs.", f"{tag} The cat runs."]


def test_text_in_pieces_keeps_its_own_placeholders():
    assert read_and_copy("\u2581The \u2581dog \u2581 <span2>")[1] == "The dog <span2>"


def test_each_sentence_asks_for_the_target_language():
    tokenizer = make_tokenizer(EN_DE, EN_FR)
    sources = [s.source for s in LineSegmenter(tokenizer, EN_FR, 100).segment_line(TWO)]
    assert [ids[:1] for ids in sources] == [tokenizer.get_source_prefix(EN_FR)] * 2


def test_bytes_that_spell_no_character_are_left_out():
    tokenizer = make_tokenizer()
    segmented = LineSegmenter(tokenizer, EN_DE, 100).segment(["The dog"])
    (ids,) = tokenizer.encode_targets(["The 😀 dog"])
    ids.remove(tokenizer.list_tokens("target").index("<0x80>"))
    assert segmented.join([ids]) == ["The dog"]


@pytest.mark.parametrize(
    ("search", "positions", "limit"),
    [
        (SearchConfig(), 1024, 160),
        (SearchConfig(), 100, 80),
        (SearchConfig(max_len_b=5), 1024, 50),
        (SearchConfig(max_len_a=1.2, max_len_b=10), 1024, 819),
    ],
)
def test_a_segment_leaves_room_for_its_translation(search, positions, limit):
    assert compute_segment_limit(search, 1024, positions) == limit
    assert compute_segment_limit(search, 30, positions) == 30


@given(st.lists(st.sampled_from([*"x., ", "dog ", "The ", "www.a.de/" + "b" * 30, "😀", "Иван"])))
def test_no_text_is_dropped(fragments):
    line = "".join(fragments).strip()
    assert read_and_copy(line, max_tokens=8)[1].replace(" ", "") == line.replace(" ", "")
    line = line.encode("ascii", "ignore").decode().strip()
    _, translation = read_and_copy(line, make_tokenizer(is_from_text=False), max_tokens=8)
    assert translation.replace(" ", "") == line.replace(" ", "")
