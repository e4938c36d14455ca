"""A tokenizer knows its model's directions, and only `get_source_prefix` gives a language tag."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtdist import ConfigError, DataError
from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.data.prepared.vocabulary import build_tokenizer
from mtdist.text.dictionary import Dictionary
from mtdist.text.directions import are_swapped, merge_directions
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import TextPipeline
from mtdist.text.tokenizer import LanguagePair, Tokenizer
from tests.support.subwords import plain_subwords, sentences_of


def pairs(text):
    return [LanguagePair(*pair.split("-")) for pair in text.split(",")]


@pytest.fixture(scope="module")
def tokenizer():
    # As a piece, <2fr> would come out of sentencepiece whole.
    subwords = plain_subwords(sentences_of(), user_defined_symbols=["<2fr>"])
    return build_tokenizer(subwords, pairs("cs-de,en-de,en-fr"))


@pytest.mark.parametrize(
    ("source", "target", "chosen"),
    [(None, "fr", "en-fr"), ("en", "de", "en-de"), ("cs", None, "cs-de"), (None, "de", "cs-de")],
)
def test_a_direction_is_chosen_if_its_target_is_certain(tokenizer, source, target, chosen):
    assert str(tokenizer.choose_direction(source, target)) == chosen


def test_a_target_is_never_guessed(tokenizer):
    with pytest.raises(ConfigError, match=r"into de and fr\. Choose one with --target-lang"):
        tokenizer.choose_direction("en", None)
    with pytest.raises(ConfigError, match="translates cs-de,en-de,en-fr, not cs-fr"):
        tokenizer.choose_direction("cs", "fr")


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["<2de>", "<2fr>", " ", " ", "▁", "▁a", "a"])).map("".join))
def test_no_text_gets_the_id_of_a_language_tag(tokenizer, text):
    tags = {tag for pair in tokenizer.language_pairs for tag in tokenizer.get_source_prefix(pair)}
    assert len(tags) == 2
    assert tags.isdisjoint(tokenizer.encode([text])[0] + tokenizer.encode_targets([text])[0])


def test_new_targets_take_the_spare_ids_until_none_is_left(tokenizer):
    spare = len(tokenizer.source.dictionary.unused_fillers)
    assert spare >= 8
    new = [LanguagePair("en", f"l{number}") for number in range(spare + 1)]
    grown = tokenizer.with_languages([*tokenizer.language_pairs, *new[:-1]])
    assert grown.has_shared_vocabulary
    assert grown.source.dictionary.only_replaces_fillers_of(tokenizer.source.dictionary)
    assert len({grown.get_source_prefix(pair)[0] for pair in grown.language_pairs}) == 2 + spare
    with pytest.raises(DataError, match=f"lacks <2l0>, .* has {spare} unused ids"):
        tokenizer.with_languages([*tokenizer.language_pairs, *new])


def test_moses_follows_the_direction():
    words = Dictionary((word, 1) for word in ["<2en>", "<2fr>", "l&apos;", "eau"])
    single = NativeTokenizer(TextPipeline("de", words), TextPipeline("en", words))
    both = single.with_languages(pairs("en-fr,fr-en"))
    moses = both.with_options(TokenizerConfig(tokenizer="moses"))
    french = moses.with_direction(LanguagePair("fr", "en"))
    assert french.encode(["l'eau"]) == [[6, 7, 2]] != moses.encode(["l'eau"])
    assert french.language_pairs == both.language_pairs


def test_the_input_unit_is_stored_only_for_paragraphs(tokenizer):
    for reads_paragraphs in (False, True):
        files = tokenizer.with_paragraphs(reads_paragraphs).to_files()
        assert ("input_unit" in files) == reads_paragraphs
        stored = Tokenizer.from_files(tokenizer.language_pairs, files, "test")
        assert stored.with_languages(pairs("it-de")).reads_paragraphs == reads_paragraphs


@pytest.mark.parametrize(
    ("known", "trained", "merged"),
    [
        ("en-de", "en-fr", "en-fr"),
        ("en-de,en-fr", "en-fr", "en-de,en-fr"),
        ("en-de,en-fr", "en-cs", "en-cs,en-de,en-fr"),
        ("de-en,fr-en", "cs-en", "cs-en,de-en,fr-en"),
        ("de-en,fr-en", "de-cs", "de-cs"),  # nothing would teach it <2en>
    ],
)
def test_fine_tuning_keeps_the_directions_that_still_work(known, trained, merged):
    assert merge_directions(pairs(known), pairs(trained)) == pairs(merged)


def test_only_reversed_directions_count_as_swapped():
    assert are_swapped(pairs("en-de,en-fr"), pairs("de-en"))
    assert not are_swapped(pairs("en-de"), pairs("de-en,en-de"))
    assert not are_swapped(pairs("de-en,en-de"), pairs("de-en"))
