import pytest

from mtdist import DataError
from mtdist.text.dictionary import Dictionary
from mtdist.text.subwords import remove_marks

COUNTS = {"b": 5, "a": 5, "c": 9, "rare": 1, "<unk>": 7}


def test_order_padding_and_ids_are_fairseqs():
    dictionary = Dictionary.from_counts(COUNTS, threshold=2)
    assert dictionary.as_text() == "c 9\na 5\nb 5\nmadeupword0000 0\n"
    assert dictionary.encode(["a", "rare", "c"]) == [5, 3, 4, 2]
    assert dictionary.decode([0, 5, 3, 2]) == ["a", "<unk>"]


def test_a_size_limit_counts_the_special_symbols():
    assert Dictionary.from_counts(COUNTS, max_size=6, padding_factor=1).symbols[4:] == ["c", "a"]


def test_text_that_spells_a_control_symbol_is_unknown():
    assert Dictionary([]).encode(["<s>", "<pad>", "</s>"]) == [3, 3, 3, 2]


def test_odd_symbols_and_overwrites_survive_a_round_trip(tmp_path):
    text = "a\u00a0b 3\n\ufeffThe 2\nThe 2\n\u00a0 1\n<unk> 0 #fairseq:overwrite\n"
    (tmp_path / "dict.txt").write_text(text)
    dictionary = Dictionary.load(tmp_path / "dict.txt")
    assert dictionary.as_text() == text
    assert dictionary.encode(["\u00a0", "<unk>"]) == [7, 8, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [("a 2", "'a' already has an id"), ("</s> 2", "already has"), ("b\t-3.2", "'symbol count'")],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(DataError, match=f"dict.txt, line 2: .*{message}"):
        Dictionary.parse(["a 1", line], "dict.txt")


def test_joining_subwords():
    assert remove_marks("Ein Hu@@ nd bel@@", "@@ ") == "Ein Hund bel"
    assert remove_marks("\u2581Ein \u2581Hu nd .", "sentencepiece") == "Ein Hund."
