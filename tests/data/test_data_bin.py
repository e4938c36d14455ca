import shutil

import numpy as np
import pytest

from mtdist import DataError
from mtdist.config.sections.data import DataBinConfig
from mtdist.data.databin.index_formats import TokenCoding
from mtdist.data.databin.indexed import write_indexed
from mtdist.data.databin.reader import DataBin
from mtdist.text.dictionary import Dictionary
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import TextPipeline
from tests.support.blocks import block_of

WORDS = Dictionary((word, 1) for word in "abcdefgh")


def store(folder, name, *texts, impl="mmap"):
    blocks = [block_of([WORDS.encode(text) for text in texts])]
    write_indexed(folder / name, blocks, TokenCoding.choose(impl, len(WORDS)))


def make(folder, sources, targets):
    folder.mkdir()
    for language, texts in (("en", sources), ("de", targets)):
        (folder / f"dict.{language}.txt").write_text(WORDS.as_text())
        store(folder, f"train.en-de.{language}", *texts)
    return folder


def link(folder, name, origin, languages=("en", "de")):
    for ending in (f"{language}.{kind}" for language in languages for kind in ("idx", "bin")):
        (folder / f"{name}.{ending}").symlink_to(origin / f"train.en-de.{ending}")


def open_bin(folder, model_target=None):
    if model_target is None:
        return DataBin(DataBinConfig(data=folder, source_lang="en", target_lang="de"))
    model_tokenizer = NativeTokenizer(TextPipeline("en", WORDS), model_target)
    return DataBin(DataBinConfig(data=folder), model_tokenizer)


def pairs(corpus):
    sides = corpus.take(np.arange(len(corpus)))
    return [">".join("".join(WORDS.decode(s)) for s in pair) for pair in zip(*sides, strict=True)]


@pytest.fixture
def real(tmp_path):
    return make(tmp_path / "real", ["a", "bb"], ["c", "d"])


@pytest.fixture
def synthetic(tmp_path):
    return make(tmp_path / "synthetic", ["eee"], ["f"])


def test_parts_are_joined_in_any_direction_and_format(real, synthetic):
    link(real, "train1.en-de", synthetic)
    store(real, "train2.de-en.en", "g", impl="lazy")
    store(real, "train2.de-en.de", "hh", impl="lazy")
    data_bin = open_bin(real)
    corpus = data_bin.open_training_corpus("train", upsample_primary=2)
    assert pairs(corpus) == ["a>c", "bb>d", "a>c", "bb>d", "eee>f", "g>hh"]
    assert corpus.source.lengths.tolist() == [2, 3, 2, 3, 4, 2]
    assert corpus.target.lengths.tolist() == [2, 2, 2, 2, 2, 3]
    assert [(p.name, p.size) for p in corpus.parts] == [("train", 2), ("train1", 1), ("train2", 1)]
    assert sorted(data_bin.split_files) == sorted(real.glob("train*"))
    backwards = DataBin(DataBinConfig(data=real, source_lang="de", target_lang="en"))
    corpus = backwards.open_training_corpus("train")
    assert pairs(corpus) == ["c>a", "d>bb", "f>eee", "hh>g"]
    assert [part.languages for part in corpus.parts] == [("de", "en")] * 3


def test_the_fingerprint_follows_every_part_and_the_upsampling(real, synthetic):
    def fingerprint(upsample=1):
        return open_bin(real).open_training_corpus("train", upsample).fingerprint

    seen = [fingerprint()]
    assert seen == [open_bin(real).open_split("train").fingerprint]
    link(real, "train1.en-de", synthetic)
    seen += [fingerprint(), fingerprint(2)]
    store(synthetic, "train.en-de.de", "g")
    assert len({*seen, fingerprint()}) == 4


def test_a_lone_part_is_not_upsampled(real, caplog):
    assert len(open_bin(real).open_training_corpus("train", 16)) == 2
    assert "--upsample-primary has no effect" in caplog.text


@pytest.mark.parametrize(
    ("name", "languages", "message"),
    [
        ("train2.en-de", ["en", "de"], "train2.en-de.de would be left out: .* no 'train1'"),
        ("train01.en-de", ["en", "de"], "train01.en-de.de would be left out"),
        ("train1.en-de", ["en"], r"train1.en-de.en has no \[de\] side"),
        ("train1.en-de", ["de"], "train1.en-de.de has no source side"),
        ("train1.en-None", ["en"], r"train1.en-None.en has no \[de\] side"),
        ("train1.src-tgt", ["en", "de"], "train1.src-tgt.de would be left out: it is not named"),
        ("train1", ["en", "de"], "train1.de would be left out: it is not named"),
    ],
)
def test_a_part_that_would_be_left_out_is_refused(real, synthetic, name, languages, message):
    link(real, name, synthetic, languages)
    with pytest.raises(DataError, match=message):
        open_bin(real).open_training_corpus("train")


def test_a_dangling_link_or_a_missing_file_is_named(real, synthetic):
    link(real, "train1.en-de", synthetic)
    (real / "train1.en-de.en.idx").unlink()
    with pytest.raises(DataError, match=r"train1\.en-de\.en\.idx is missing"):
        open_bin(real).open_training_corpus("train")
    (real / "train1.en-de.en.idx").symlink_to("synthetic/train.en-de.en.idx")
    shutil.rmtree(synthetic)
    with pytest.raises(DataError, match=r"is a link to synthetic/train\.en-de\.en\.idx, which is"):
        open_bin(real).open_training_corpus("train")


def test_the_parts_of_other_directions_get_a_warning(real, synthetic, caplog):
    for name in ("train1.en-de", "train1.de-en", "train.en-fr", "train1.en-fr", "train2.en-fr"):
        link(real, name, synthetic)
    assert len(open_bin(real).open_training_corpus("train")) == 3
    left_out = [message.split(".* is left out")[0] for message in caplog.messages]
    assert left_out == [f"{real}/train{name}" for name in ("1.de-en", "1.en-fr", "2.en-fr")]


def test_a_link_to_data_of_another_dictionary_is_refused(real, synthetic):
    link(real, "train1.en-de", synthetic)
    (synthetic / "dict.de.txt").write_text("a 9\nb 9\nmadeupword0000 0\n")
    assert len(open_bin(real).open_training_corpus("train")) == 3
    (synthetic / "dict.de.txt").write_text("b 1\na 1\n")
    with pytest.raises(DataError, match=r"made with .*synthetic/dict\.de\.txt.*id 4 is 'b'"):
        open_bin(real).open_training_corpus("train")


def test_a_shard_is_read_with_the_first_shards_dictionaries(real, synthetic):
    config = DataBinConfig(data=f"{real}:{synthetic}")
    (synthetic / "dict.de.txt").unlink()
    assert pairs(DataBin(config, shard=1).open_split("train")) == ["eee>f"]
    (synthetic / "dict.en.txt").write_text("z 1\n")
    with pytest.raises(DataError, match="id 4 is 'z'"):
        DataBin(config, shard=1).open_split("train")


@pytest.mark.parametrize(
    ("name", "dictionary"),
    [
        ("test.en-de.en", "dict.en.txt"),
        ("test.de-en.en", "dict.en.txt"),
        ("test.en-None.en", "dict.en.txt"),
        ("test", "dict.txt"),
    ],
)
def test_a_source_only_split_needs_only_the_source_dictionary(tmp_path, name, dictionary):
    store(tmp_path, name, "ab")
    (tmp_path / dictionary).write_text(WORDS.as_text())
    models = TextPipeline("de", WORDS)
    data = open_bin(tmp_path, model_target=models)
    source, target = data.open_sides("test")
    assert (source[0].tolist(), target) == ([4, 5, 2], None)
    assert data.tokenizer.target is models
    assert data.tokenizer_files == [tmp_path / dictionary]
    with pytest.raises(DataError, match=r"dict\.de\.txt"):
        open_bin(tmp_path)


def test_a_models_dictionary_never_stands_in_for_that_of_references(real):
    models = TextPipeline("de", Dictionary([("z", 1)]))
    assert open_bin(real, model_target=models).tokenizer.target.dictionary == WORDS
    (real / "dict.de.txt").unlink()
    with pytest.raises(DataError, match=r"cannot be read without .*dict\.de\.txt"):
        open_bin(real, model_target=models).open_sides("train")


def test_a_missing_split_lists_those_there_are(real):
    (real / "test.en-de.en").write_text("a b\n")
    with pytest.raises(DataError, match=r"Its splits are: train\.en-de\.\n.*--dataset-impl raw"):
        open_bin(real).open_sides("test")
