import sys
from dataclasses import replace
from unittest import mock

import pytest

from mtdist import ConfigError, DataError
from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.text.dictionary import Dictionary
from mtdist.text.input_encoder import InputEncoder
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import TextPipeline
from tests.support.subwords import pipeline_of, plain_subwords, sentences_of

MERGES = ["l o", "lo w</w>", "e r</w>"]
CODES = {
    "subword_nmt": "\n".join(["#version: 0.2", *MERGES]),
    "fastbpe": "".join(f"{merge} 5\r\n" for merge in MERGES),
}


def encoder_for(side, config=None, folders=(), target=None):
    return InputEncoder(NativeTokenizer(side, target or side), config or TokenizerConfig(), folders)


def read(encoder, sentence):
    (ids,), tokenizer = encoder.encode([sentence])
    return tokenizer.format_tokens(ids, side="source")


def assert_round_trip(text, symbols, **options):
    side = TextPipeline("en", Dictionary((symbol, 1) for symbol in set(symbols.split())))
    (ids,), tokenizer = encoder_for(side, TokenizerConfig(**options)).encode([text])
    assert tokenizer.format_tokens(ids) == symbols
    assert tokenizer.decode(ids) == text


@pytest.fixture
def codes(tmp_path):
    return lambda text: (tmp_path / "codes").write_text(text) and tmp_path / "codes"


@pytest.mark.parametrize("kind", CODES)
def test_merges_split_words_and_the_separator_joins_them(codes, kind):
    options = {"bpe": kind, "bpe_codes": codes(CODES[kind])}
    assert_round_trip("low, lower", "low , lo@@ w@@ er", tokenizer="moses", **options)
    assert_round_trip("low lower", "low lo+ w+ er", bpe_separator="+", **options)


def test_the_moses_flags():
    text = 'A "well-fed" dog.'
    assert_round_trip(text, "A &quot; well @-@ fed &quot; dog .", tokenizer="moses")
    flags = {"moses_no_escape": True, "moses_no_dash_splits": True}
    assert_round_trip(text, 'A " well-fed " dog .', tokenizer="moses", **flags)
    assert_round_trip(text, text, tokenizer="space")


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (
            "subword_nmt",
            CODES["fastbpe"],
            "holds no subword_nmt merges. Try --bpe fast",
        ),
        ("fastbpe", CODES["subword_nmt"], "Try --bpe subword_nmt"),
        ("subword_nmt", "l o\nlow\n", "line 2: expected two subwords"),
        ("subword_nmt", "#version: 9\nl o", "only 0.1 and 0.2"),
        ("subword_nmt", "#version: 0.2\n", "has no merges"),
        ("fastbpe", "\n", "has no merges"),
    ],
)
def test_other_files_are_refused_as_codes(codes, kind, text, message):
    with pytest.raises(DataError, match=message):
        assert_round_trip("low", "low", bpe=kind, bpe_codes=codes(text))


def test_missing_libraries_are_named(codes, monkeypatch):
    for module in ("sacremoses", "subword_nmt.apply_bpe"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match="pip install sacremoses"):
        assert_round_trip("low", "low", tokenizer="moses")
    with pytest.raises(ConfigError, match="pip install subword-nmt"):
        assert_round_trip("low", "low", bpe="fastbpe", bpe_codes=codes(CODES["fastbpe"]))


def test_loose_accents_are_composed_only_where_the_dictionary_lacks_them():
    dictionary = Dictionary((symbol, 1) for symbol in ["B\u00e4r", "\u2581\u00e4", "e\u0301"])
    encoder = encoder_for(TextPipeline("en", dictionary))
    tokens = [read(encoder, text) for text in ("Ba\u0308r", "e\u0301", "\u2581a\u0308")]
    assert tokens == ["B\u00e4r", "e\u0301", "<unk>"]


@pytest.mark.parametrize("where", ["folder", "checkpoint"])
def test_text_that_would_be_unknown_is_split_with_the_model_at_hand(tmp_path, where):
    right = pipeline_of(plain_subwords(sentences_of(), 30))
    (tmp_path / "wrong.model").write_bytes(plain_subwords(sentences_of(), 70).to_bytes())
    if where == "folder":
        (tmp_path / "right.model").write_bytes(right.subwords.to_bytes())
        pipeline, config = replace(right, subwords=None), TokenizerConfig()
    else:
        pipeline, config = right, TokenizerConfig(spm_model=tmp_path / "wrong.model")
    encoder = encoder_for(pipeline, config, [tmp_path])
    text = ["Katze Wasser Auto"]
    (ids,), default = right.encode(text), encoder.encode([]).tokenizer
    given = encoder.encode([right.format_tokens(ids)])
    assert given.ids == [ids]
    assert given.tokenizer is default  # text in pieces changes nothing
    raw = encoder.encode(text)
    assert raw.ids == [ids]
    assert [raw.tokenizer.decode(ids)] == text


@pytest.mark.parametrize("kind", CODES)
def test_bpe_codes_at_hand_are_used_for_raw_text_alone(codes, tmp_path, kind):
    codes(CODES[kind])
    side = TextPipeline("en", Dictionary((symbol, 1) for symbol in ["low", "lo@@", "w@@", "er"]))
    encoder = encoder_for(side, folders=[tmp_path])
    (ids,), tokenizer = encoder.encode(["lo@@ x"])
    assert tokenizer.decode(ids) == "lo@@ <unk>"
    (ids,), tokenizer = encoder.encode(["low lower"])
    assert tokenizer.format_tokens(ids, side="source") == "low lo@@ w@@ er"
    assert tokenizer.decode(ids) == "low lower"


@pytest.fixture
def bpe_encoder(codes, tmp_path):
    codes(CODES["subword_nmt"])
    symbols = ["low", "lo@@", "w@@", "er", "<2de>", "@@@", "@"]
    side = TextPipeline("en", Dictionary((symbol, 1) for symbol in symbols))
    return encoder_for(side, folders=[tmp_path])


def test_subwords_are_taken_as_given_after_raw_text_too(bpe_encoder):
    assert read(bpe_encoder, "lower@@ er") == "<unk> er"
    raw, split = "<2de> low low low low low lower", "<2de> low low low low low lo@@ w@@ er"
    assert [read(bpe_encoder, line) for line in (raw, split, raw)] == [split] * 3
    assert (
        len({tuple(ids) for ids in bpe_encoder.encode(["lo@@ w@@ er", "lower", "lower"]).ids}) == 1
    )
    assert read(bpe_encoder, "lower @@") == "lo@@ w@@ er @@@ @"


def test_only_much_unknown_text_asks_for_subword_nmt(bpe_encoder, monkeypatch):
    monkeypatch.setitem(sys.modules, "subword_nmt.apply_bpe", None)
    assert read(bpe_encoder, "x") == "<unk>"
    with pytest.raises(ConfigError, match=r"codes needs: pip install subword-nmt"):
        read(bpe_encoder, "lower " * 10)


def test_a_model_at_hand_splits_text_with_a_stray_mark_and_joins_no_words(tmp_path):
    right = pipeline_of(plain_subwords(sentences_of(), 30))
    (tmp_path / "right.model").write_bytes(right.subwords.to_bytes())
    words = TextPipeline("de", Dictionary([("a", 1), ("dog", 1)]))
    encoder = encoder_for(replace(right, subwords=None), folders=[tmp_path], target=words)
    text = ["Katze \u2581 Wasser Auto"]
    ids, tokenizer = encoder.encode(text)
    assert ids == right.encode(text)
    assert tokenizer.decode(*words.encode(["a dog"])) == "a dog"


def test_codes_at_hand_do_not_overrule_a_flag_for_an_unknown_character(codes, tmp_path):
    codes(CODES["subword_nmt"])
    (tmp_path / "named").write_text(CODES["subword_nmt"] + "\nlo w\nlow er</w>")
    symbols = ["low", "lo@@", "w@@", "er", "lower"]
    side = TextPipeline("en", Dictionary((symbol, 1) for symbol in symbols))
    config = TokenizerConfig(bpe="subword_nmt", bpe_codes=tmp_path / "named")
    with mock.patch("mtdist.text.subword_search._MIN_COVERAGE", 0.5):
        encoder = encoder_for(side, config, [tmp_path])
        assert read(encoder, "lower x") == "lower <unk>"
