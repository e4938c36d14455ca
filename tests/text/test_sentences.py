import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtdist.text.raw.sentences import (
    consists_of_paragraphs,
    find_list_marker,
    halve,
    join_sentences,
    split_sentences,
)

LONG = "We have walked for many hours through the rain, and nobody wants to go on any further."
FRAGMENTS = [*"Aa .!?\"'„“»(),3。」と፡ก\ufffc\u0301", "Mr. ", "dog ", "..."]


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("en", "A dog runs. |Does it? |Yes!"),
        ("en", "It's John's. |It's fine."),
        ("en", "hi there. |my order is late. |can you help?"),
        ("en", "1. Open it. |2. Close it."),
        ("en", 'He said "Go." |Then we all went home.'),
        ("en", f'"{LONG} |{LONG}"'),
        ("en", "Dr. Lee met Ms. Scovell and J. K. Rowling in the U.S. last year."),
        ("en", "It weighs abt. five pounds."),
        ("en", "Great! |what size would you like?"),
        ("en", "It takes approx. 5 days, or max. 7 incl. Sunday."),
        ("en", "We use ASP.NET and Math.PI. |They work."),
        ("de", "Der Preis ist inkl. Steuer und zzgl. Versand."),
        ("en", '"Are you ready?" CNN reported.'),
        ("deu_Latn", "Der 3. Mann kam am 1. Oktober, z. B. mit dem Bus. |Er blieb."),
        ("de", "„Warum?“, fragte sie. |Er schwieg."),
        ("fr", "« Non », dit M. Adams. |Il part."),
        ("ja", "「行きます。」と彼は言った。|雨が降った。"),
        ("zh", "你好。|我很好。"),
        ("am", "ሰላም ነው፡፡ |ዩ.ኤስ ትልቅ ናት። |ደህና ነኝ።"),
        ("th", "ดร. สมชายมาถึงในปี พ.ศ. 2561 แล้วก็กลับบ้าน"),
        ("th", "วันนี้อากาศดีมาก" * 10 + " |" + "พรุ่งนี้ฝนจะตก" * 10),
        ("my own code", "A dog runs. |A cat sits."),
    ],
)
def test_where_sentences_end(language, marked):
    assert split_sentences(marked.replace("|", ""), language) == marked.split("|")


@pytest.mark.parametrize(
    "marked",
    [
        "Yes. |The dog runs, and the cat sits down",
        "the dog runs; |the cat, the man and the bird sit",
        "the dog runs, |the cat and the man sit",
        "the dog |runs on",
        "犬が走り、|猫が座って鳥が飛ぶ",
        "e\u0301e\u0301|e\u0301e\u0301",
    ],
)
def test_a_text_is_halved_at_its_strongest_break(marked):
    assert halve(marked.replace("|", ""), "en") == marked.split("|")


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=2, max_size=40).map("".join))
def test_the_parts_add_up_to_the_text(text):
    for parts in (split_sentences(text, "de"), split_sentences(text * 9, "en"), halve(text, "ja")):
        assert "".join(parts) in (text, text * 9)
        assert all(parts)


def test_only_chinese_and_japanese_join_without_a_space():
    assert join_sentences(["Ja.", "", "Nein."]) == "Ja. Nein."
    assert join_sentences(["はい。", "「OK。」", "雨だ"]) == "はい。「OK。」雨だ"
    assert join_sentences(["네.", "아니요."]) == "네. 아니요."
    assert join_sentences(["ใช่", "ไม่"]) == "ใช่ ไม่"


def test_an_ordinal_is_no_list_marker():
    assert [find_list_marker("3. Mai", code) for code in ("en", "de")] == ["3. ", ""]


def test_abbreviations_do_not_make_paragraphs():
    assert not consists_of_paragraphs(["Der 3. Mann kam."] * 3, "de")
    assert consists_of_paragraphs(["Er kam. Sie ging.", "Ja.", "Er kam. Sie ging."], "de")


@pytest.mark.parametrize(("language", "name"), [("en", "src.eng"), ("am", "ref.amh")])
def test_news_is_split_between_its_lines_and_seldom_inside_them(test_data, language, name):
    lines = (test_data / "ntrex" / f"newstest2019-{name}.txt").read_text().splitlines()[:600]
    assert sum(len(split_sentences(line, language)) > 1 for line in lines) < 0.04 * len(lines)
    paragraphs = (" ".join(lines[start : start + 6]) for start in range(0, len(lines), 6))
    assert sum(len(split_sentences(each, language)) for each in paragraphs) > 0.8 * len(lines)
