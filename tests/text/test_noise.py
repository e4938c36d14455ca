"""Noise changes both sides of a pair alike."""

import re
import unicodedata

from hypothesis import given, settings
from hypothesis import strategies as st

from mtdist.text.lines import clean_sentence
from mtdist.text.raw.noise import NoiseMaker
from mtdist.text.raw.placeholders import PLACEHOLDERS

SOURCE, TARGET = "Anna pays 12.50 for the pizza.", "Anna zahlt 12.50 für die Pizza."
SENTENCES = st.text(max_size=30).map(clean_sentence).filter(bool)


def draw(count, source=SOURCE, target=TARGET, placeholders=PLACEHOLDERS):
    noise = NoiseMaker([source], placeholders)
    return [noise.add_noise(source, target) for _ in range(count)]


def test_both_sides_gain_the_same_spans_or_change_case():
    kinds = set()
    for source, target in draw(500):
        if (source.lower(), target.lower()) == (SOURCE.lower(), TARGET.lower()):
            kinds.add("upper" if source.isupper() else "lower" if source.islower() else "title")
            assert source.isupper() == target.isupper()
            continue
        gained = [
            sorted({word.rstrip(".") for word in new.split()} - set(old[:-1].split()))
            for new, old in ((source, SOURCE), (target, TARGET))
        ]
        assert gained[0] == gained[1] != []
        kinds.add("placeholder" if "<span" in source else "spelled")
    assert kinds == {"upper", "lower", "title", "placeholder", "spelled"}


@settings(max_examples=40)
@given(SENTENCES, SENTENCES)
def test_any_pair_stays_on_one_line_with_each_placeholder_once_on_each_side(source, target):
    for pair in draw(5, source, target):
        assert [clean_sentence(side) for side in pair] == [side.strip() for side in pair]
        found = [sorted(re.findall(r"<span\d>", side)) for side in pair]
        assert found[0] == found[1] == sorted(set(found[0]))


def test_a_model_without_placeholders_gets_none():
    assert not any("<span" in source for source, _ in draw(100, placeholders=()))


def test_words_in_the_script_of_the_source_are_never_copied():
    def list_scripts(source):
        letters = "".join(target for _, target in draw(1500, source, "Hello.", ()))
        return {unicodedata.name(c).split()[0] for c in letters if c.isalpha()}

    assert "CYRILLIC" in list_scripts("Hallo.") - list_scripts("Привет.")
