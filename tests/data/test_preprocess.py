import random
import tracemalloc

import pytest

from mtdist import ConfigError, DataError
from mtdist.config.common import DataBinConfig
from mtdist.config.flags import parse_flags
from mtdist.config.preprocess import PreprocessConfig
from mtdist.data.data_bin import DataBin
from mtdist.data.preprocess import preprocess


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(flags, languages="-s en -t xx"):
    config = parse_flags(PreprocessConfig, "preprocess", f"{languages} {flags}".split())
    preprocess(config)
    return config.destdir


def write(prefix, source, target, languages=("en", "xx")):
    for language, lines in zip(languages, (source, target), strict=True):
        with open(f"{prefix}.{language}", "w") as file:  # noqa: PTH123
            file.writelines(f"{line}\n" for line in lines)


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


def sentences(folder, split="train", **languages):
    data = DataBin(DataBinConfig(data=folder, **languages))
    corpus = data.split(split)
    return [
        [vocabulary.as_text(side[index].tolist()) for index in range(len(corpus))]
        for vocabulary, side in zip(data.vocabularies, (corpus.source, corpus.target), strict=True)
    ]


@pytest.mark.parametrize(("model", "joined"), [("a", "--joined-dictionary"), ("b", "")])
@pytest.mark.parametrize("from_raw_text", [False, True])
def test_files_equal_fairseqs_byte_for_byte(golden, model, joined, from_raw_text):
    suffix, subwords = ("", f"--spm-model {golden}/spm.model") if from_raw_text else (".spm", "")
    splits = " ".join(f"--{s}pref {golden}/text/{s}{suffix}" for s in ("train", "valid", "test"))
    folder = run(f"{splits} {joined} {subwords}", "-s en -t de")
    for pattern in ("dict.*", "*.idx", "*.bin"):
        assert contents(folder, pattern) == contents(golden / model / "data-bin", pattern)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize("joined", ["--joined-dictionary", ""])
def test_raw_text_comes_back_as_it_went_in(toy_text, kind, joined):
    odd = ["\uff21\uff22 \ufb01ne x\u00b2", "\u0dc1\u0dca\u200d\u0dbb\u0dd3 oui\u00a0!", "", "@@"]
    text = [(toy_text / f"train.{side}").read_text().splitlines() + odd for side in ("en", "xx")]
    write("train", *text)
    folder = run(f"--trainpref train --spm-vocab-size 80 --spm-model-type {kind} {joined}")
    assert sentences(folder) == text
    files = contents(folder)
    assert (files["spm.en.model"] == files["spm.xx.model"]) == bool(joined)
    assert (files["dict.en.txt"] == files["dict.xx.txt"]) == bool(joined)


def test_two_nodes_make_the_same_data_bin(toy_text):
    flags = f"--trainpref {toy_text}/train --spm-vocab-size 70 --spm-sample-lines 200"
    assert contents(run(f"{flags} --destdir a")) == contents(
        run(f"{flags} --destdir b --workers 2")
    )


def test_coverage_leaves_rare_characters_unknown(toy_text):
    text = [*(toy_text / "train.en").read_text().splitlines(), "The \u732b."]
    write("train", text, text)
    folder = run("--trainpref train --spm-vocab-size 70 --spm-character-coverage 0.9995")
    assert sentences(folder)[0][-1] == "The <unk>."


def test_more_splits_join_a_data_bin_but_its_dictionary_cannot_change():
    write("train", ["a b"], ["c"])
    write("more", ["b z"], ["c"])
    folder = run("--trainpref train")
    given = f"--srcdict {folder}/dict.en.txt --tgtdict {folder}/dict.xx.txt"
    run(f"--validpref train,more {given}")
    assert sentences(folder, "valid1") == [["b <unk>"], ["c"]]
    before = contents(folder)
    with pytest.raises(DataError, match=r"dict\.en\.txt exists and would change"):
        run("--trainpref more")
    assert contents(folder) == before


def test_a_data_bins_sentencepiece_model_cannot_change(toy_text, toy_bin):
    folder = run(f"--trainpref {toy_text}/train --spm-vocab-size 60 --joined-dictionary")
    given = f"--joined-dictionary --srcdict {folder}/dict.en.txt --spm-model {toy_bin}/spm.en.model"
    with pytest.raises(DataError, match=r"spm\.en\.model exists and would change"):
        run(f"--testpref {toy_text}/test {given}")


def test_languages_are_read_from_file_names_in_either_direction():
    write("train", ["um"], ["one"], ("pt-BR", "en"))
    folder = run("--trainpref train", "-s pt-BR -t en")
    assert sentences(folder) == [["um"], ["one"]]
    assert sentences(folder, source_lang="en") == [["one"], ["um"]]
    with pytest.raises(ConfigError, match="holds pt-BR-en"):
        sentences(folder, target_lang="fr")


@pytest.mark.parametrize(
    ("flags", "kind", "message"),
    [
        ("--validpref absent", DataError, "no file absent.en"),
        ("--testpref uneven", DataError, "uneven.en has 2 lines, but uneven.xx has 1"),
        ("--testpref empty", DataError, "are empty"),
        ("--spm-vocab-size 9000", ConfigError, r"more than this text can fill. Use \d+ or less"),
        ("--spm-vocab-size 5", ConfigError, r"cannot hold this text's characters. Use \d+ or more"),
        ("--spm-model train.en", DataError, "not a sentencepiece model"),
        ("--spm-model empty.en", DataError, "not a sentencepiece model"),
        ("--srcdict train.en", DataError, "line 1: expected 'symbol count'"),
        ("--srcdict empty.en", DataError, "is empty"),
        ("--encoding klingon", ConfigError, "not a known encoding"),
    ],
)
def test_bad_input_leaves_nothing_behind(tmp_path, flags, kind, message):
    write("train", ["some text here"], ["more text there"])
    write("uneven", ["a", "b"], ["a"])
    write("empty", [], [])
    with pytest.raises(kind, match=message):
        run(f"--trainpref train --destdir new/folder {flags}")
    assert not (tmp_path / "new").exists()


def test_memory_does_not_grow_with_the_corpus():
    peaks = []
    for lines in (4_000, 24_000):
        generator = random.Random(0)
        text = [" ".join(generator.choices("abcdefgh", k=4)) for _ in range(lines)]
        write("train", text, text)
        tracemalloc.start()
        run(f"--trainpref train --destdir {lines} --spm-vocab-size 20 --spm-sample-lines 1000")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
