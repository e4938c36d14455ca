"""The native tokenizer, as code outside text/ sees it."""

import pytest

from mtdist import DataError
from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.text.dictionary import Dictionary
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import TextPipeline
from mtdist.text.tokenizer import LanguagePair, Tokenizer
from tests.support.subwords import pipeline_of, plain_subwords, sentences_of


@pytest.fixture(scope="module")
def tokenizer():
    words = Dictionary((symbol, 3) for symbol in ["ca@@", "t", "."])
    return NativeTokenizer(pipeline_of(plain_subwords(sentences_of())), TextPipeline("de", words))


def test_each_side_has_its_own_steps(tokenizer):
    (source,), (target,) = tokenizer.encode(["Haus Auto"]), tokenizer.encode_targets(["ca@@ t x"])
    assert tokenizer.decode(source, side="source") == "Haus Auto"
    assert target == [4, 5, tokenizer.special_ids.unk, tokenizer.special_ids.eos]
    assert tokenizer.decode(target, unknown="?") == "ca@@ t ?"
    assert (tokenizer.source_size, tokenizer.target_size) == (51, 7)
    assert not tokenizer.has_shared_vocabulary
    assert not tokenizer.joins_subwords


def test_options_change_only_the_copy(tokenizer):
    joining = tokenizer.with_options(TokenizerConfig(remove_bpe="@@ ", tokenizer="moses"))
    assert (joining.decode([4, 5, 6]), joining.format_tokens([4, 5, 6])) == ("cat.", "cat .")
    assert tokenizer.decode([4, 5, 6]) == "ca@@ t ."


def test_joining_by_the_bpe_flag_reads_no_file(tokenizer, tmp_path):
    joining = tokenizer.with_options(TokenizerConfig(bpe="fastbpe", bpe_codes=tmp_path / "none"))
    assert (joining.decode([4, 5]), joining.format_tokens([4, 5])) == ("cat", "ca@@ t")


def test_its_files_rebuild_it(tokenizer):
    files = tokenizer.to_files()
    assert list(files) == ["source.dictionary", "source.sentencepiece", "target.dictionary"]
    rebuilt = Tokenizer.from_files([LanguagePair("en", "de")], files, "model")
    assert rebuilt == tokenizer
    assert rebuilt.to_files() == files


def test_other_languages_keep_the_ids_but_are_refused_as_data(tokenizer):
    renamed = tokenizer.with_languages([LanguagePair("fr", "de")])
    assert renamed.compute_fingerprints() == tokenizer.compute_fingerprints()
    with pytest.raises(DataError, match="model translates en-de, but the data is fr-de"):
        tokenizer.require_same_ids(renamed, "model")
