import pytest

from mtdist.text.subwords import remove_marks


@pytest.mark.parametrize(
    ("mark", "text"),
    [
        ("@@ ", "a c@@ at"),
        ("subword_nmt", "a c@@ at"),
        ("sentencepiece", "\u2581a \u2581c at"),
        ("wordpiece", "_a _c at"),
        ("letter", "a | c a t |"),
        ("_EOW", "a_EOW c at_EOW"),
        ("silence", "<SIL> a <SIL> cat"),
    ],
)
def test_each_of_fairseqs_marks_is_removed(mark, text):
    assert remove_marks(text, mark) == "a cat"
