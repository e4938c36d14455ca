import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtdist.text.raw.foreign_names import NameFinder
from mtdist.text.raw.placeholders import PLACEHOLDERS, restore_spans
from mtdist.text.raw.spans import mark_spans
from mtdist.text.tokenizer import LanguagePair
from tests.support.copying import make_tokenizer

FRAGMENTS = [*"a1.,-@#$ (😀я東\ufffc", "www.", "<span1>", "com", "https://"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join)


class Vocabulary:
    def __init__(self, tokens, *pair):
        self._tokens, self.language_pairs = tokens.split(), [LanguagePair(*pair)]

    def list_tokens(self, side):
        return self._tokens


def assert_marks(mark, expected):
    parts = expected.split("|")
    assert mark("".join(parts)) == ("\ufffc".join(parts[::2]), tuple(parts[1::2]))


@pytest.mark.parametrize(
    "expected",
    [
        "See |https://en.wikipedia.org/wiki/A_(b)|, or (|www.a.de/x?y=1&z=2|).",
        "Open |youtu.be/dQw4|, |acme.com| or |report.pdf|. Thanks.it works",
        "詳細は|https://a.com/x|をご覧ください。|a@b.com|まで",
        "Ask |a.b+c@x.co.uk| or |@bob_1|. |#fun #sun|",
        "|€1,234.56| or |3 499,00 €| or |US$5|.",
        "Call |+49 30 901820| or |(555) 123-4567| about |AB-1234| and |1Z999AA101|.",
        "On May 5 2019 dial |555 213 4567|.",
        "|v1.2.3| of |12/05/2020| has |12345| lines and a |10,000|-strong team.",
        "In 2019, 25 10-year-old boys met at 7:30 pm for 3.5 hours in mid-1990s COVID-19 style.",
        "|👩\u200d👩\u200d👧| a |🇩🇪| b |1\ufe0f\u20e3| c |🙏🏽 ❤\ufe0f|",
        "We open 10am-11am, 5:30-6:30pm or 8-9:15, and close at 10.30 PM. Log |12:30:45|.",
        "注文|#123|を確認してください。#タグです",
        "It costs |$5-10| or |1,000-2,000 €|.",
        "A |<span1>| and a |\ufffc|.",
    ],
)
def test_spans_of_each_kind(expected):
    assert_marks(mark_spans, expected)


@pytest.mark.parametrize(
    ("vocabulary", "expected"),
    [
        (Vocabulary("é ü", "en", "de"), "|Иван Петров|, |東京|, |Dvořák|, café, ÜBER |→| |محمد|"),
        (Vocabulary("Иван", "en", "ru"), "We met |Иван| there"),
        (Vocabulary("は を", "ja", "en"), "鬱は|Иван|とiPhoneを"),
        (Vocabulary("です ます", "jp", "en"), "Microsoft Officeを使う"),
        (Vocabulary("Салом дунё", "uz", "ru"), "Салом дунё"),
        (Vocabulary("š", "sr", "en"), "Kako si, šta ima"),
    ],
)
def test_names_are_spans_but_the_sources_own_words_are_not(vocabulary, expected):
    finder = NameFinder(vocabulary, vocabulary.language_pairs[0].source)
    assert_marks(lambda line: finder.mark(mark_spans(line)), expected)


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("Pay $1 to a@b.de.", "An <span2> zahle <span1>.", "An a@b.de zahle $1."),
        ("Pay $1.", "Zahle <span1> <span1> <span4>.", "Zahle $1."),
        ("Pay $1.", "Zahle.", "Zahle $1."),
        ("$1 is a lot.", "Ist viel.", "$1 Ist viel."),
        ("Pay me $1 or $2 now", "Zahle mir jetzt <span1>", "Zahle mir jetzt $1 $2"),
        ("See www.a.de now", "Sieh<span1>jetzt", "Sieh www.a.de jetzt"),
        ("A 1,000km trip", "Eine <span1>km-Reise", "Eine 1,000km-Reise"),
        ("Type <span2> or $1", "Tippe <span1> oder <span2>", "Tippe <span2> oder $1"),
    ],
)
def test_the_safety_net(source, output, expected):
    assert restore_spans(output, mark_spans(source)) == expected


@given(TEXTS)
def test_marking_loses_nothing(line):
    marked = NameFinder(make_tokenizer(), "en").mark(mark_spans(line))
    assert marked.unmark() == marked.merge_lists().unmark() == line


@given(st.integers(0, 14), st.lists(st.sampled_from([*PLACEHOLDERS, " ", "a", ".", "\ufffc"])))
def test_each_span_comes_back_once_whatever_the_model_writes(count, output):
    spans = [f"www.{number}.org" for number in range(count)]
    restored = restore_spans("".join(output), mark_spans(" and ".join(spans)))
    assert [restored.count(span) for span in spans] == [1] * count
    assert "<" not in restored
    assert "\ufffc" not in restored
