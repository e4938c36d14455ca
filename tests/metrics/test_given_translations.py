from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtdist import DataError
from mtdist.data.readers.corpus import TextCorpus
from mtdist.metrics.evaluation_sets import EvaluationSet
from mtdist.metrics.given_translations import line_up
from mtdist.text.tokenizer import LanguagePair


def make_set(kinds, name="test"):
    """Each letter is a row with (b)oth sides, only a (s)ource, only a (r)eference, or (n)either."""
    rows = [
        (n, f"source {n}" * (kind in "bs"), f"reference {n}" * (kind in "br"))
        for n, kind in enumerate(kinds, 1)
    ]
    return EvaluationSet(TextCorpus(Path(name), name, LanguagePair("en", "de"), (), "", list), rows)


def read(lines, *kinds):
    """Each letter of `lines` is a line, and a dot is a blank one."""
    sets = [make_set(each, f"test{n}") for n, each in enumerate(kinds)]
    found = line_up("hyp", [line.strip(".") for line in lines], sets)
    return " ".join("".join(line or "." for line in found[each]) for each in sets)


@pytest.mark.parametrize(
    ("lines", "kinds", "expected"),
    [
        ("A.C", "bbb", "A.C"),
        ("AB.", "bbb", "AB."),
        ("ABC..", "bbb", "ABC"),
        (".A.BC", "bbb", "ABC"),
        ("A.xB", "brsb", "AB"),
        ("AxxB", "brsb", "AB"),
        ("AxB", "brsb", "AB"),
        ("AB", "brsb", "AB"),
        ("AB.", "bnb", "AB"),
        ("A.B", "bnbn", "AB"),
        ("Ax.C", "bsbb", "A.C"),
        ("AB.CD", "bb bb", "AB CD"),
        ("A.BC", "bnb b", "AB C"),
    ],
)
def test_lines_meet_their_rows(lines, kinds, expected):
    assert read(lines, *kinds.split()) == expected


@pytest.mark.parametrize(
    ("lines", "kinds", "message"),
    [
        ("AB", "bbb", "hyp has 2 lines, but test0 en-de has 3 rows. Give one line for each row"),
        ("ABCD", "bbb", "hyp has 4 lines"),
        ("AB", "bb b", "test0 en-de has 2 rows, test1 en-de has 1 rows. Join the translations"),
        ("...", "bbb", "hyp holds no translations"),
        ("ABC.", "bsbb", "more than one way, since it has blank lines and row 2 lacks a side"),
    ],
)
def test_lines_that_do_not_fit_are_refused(lines, kinds, message):
    with pytest.raises(DataError, match=message):
        read(lines, *kinds.split())


@given(
    st.text("bbsrn", max_size=8).filter(lambda kinds: "b" in kinds),
    st.sampled_from(["bsrn", "bs", "b"]),
    st.integers(0, 2),
)
def test_no_translation_is_ever_given_to_another_row(kinds, covered, blank_ends):
    test_set = make_set(kinds)
    rows = zip(test_set.rows, kinds, strict=True)
    lines = [source.upper() for (_, source, _), kind in rows if kind in covered]
    try:
        found = line_up("hyp", lines + [""] * blank_ends, [test_set])
    except DataError as error:
        found = str(error)
    if isinstance(found, str):
        assert "more than one way" in found
        assert blank_ends or not lines[-1]
    else:
        assert found[test_set] == [source.upper() for source in test_set.sources]


def test_a_copy_of_the_source_and_blank_translations_are_pointed_out(caplog):
    test_set = make_set("bbb")
    line_up("hyp", test_set.references, [test_set])
    assert not caplog.messages
    line_up("hyp", test_set.sources, [test_set])
    line_up("hyp", ["A", "", "C"], [test_set])
    assert "hyp repeats the source of test en-de" in caplog.messages[0]
    assert "hyp leaves 1 of the scored lines of test en-de blank" in caplog.messages[1]
