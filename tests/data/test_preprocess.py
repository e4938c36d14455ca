import gzip
import itertools
import logging
import multiprocessing
import os
import random
import re
import tracemalloc
from pathlib import Path

import pytest
import sentencepiece

import mtdist.data.databin.text_files
import mtdist.text.stream
from mtdist import ConfigError, DataError
from mtdist.config.commands.preprocess import PreprocessConfig
from mtdist.config.parsing.flags import parse_flags
from mtdist.config.sections.data import DataBinConfig
from mtdist.data.databin.preprocess import preprocess
from mtdist.data.databin.reader import DataBin
from mtdist.text.dictionary import Dictionary
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import TextPipeline
from mtdist.text.subwords.sentencepiece import SentencePieceModel


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(mtdist.text.stream, "_READ_BYTES", 1024)


def run(flags, languages="-s en -t xx"):
    config = parse_flags(PreprocessConfig, "preprocess", f"{languages} {flags}".split())
    preprocess(config)
    return config.destdir


def write(prefix, source, target, languages=("en", "xx")):
    for language, lines in zip(languages, (source, target), strict=True):
        Path(f"{prefix}.{language}").write_text("".join(f"{line}\n" for line in lines))


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern) if path.suffix != ".log"}


def sentences(folder, split="train", **languages):
    data = DataBin(DataBinConfig(data=folder, **languages))
    corpus = data.open_split(split)
    return [
        [pipeline.decode(side[index].tolist()) for index in range(len(corpus))]
        for pipeline, side in zip(data.tokenizer.sides, (corpus.source, corpus.target), strict=True)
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


@pytest.mark.usefixtures("small_blocks")
def test_text_is_judged_by_its_first_lines_however_it_arrives(golden):
    raw, pieces = (
        (golden / "text" / name).read_text().splitlines() for name in ("train.en", "train.spm.en")
    )
    text = [*raw[:70], *(f"<2xx> {line}" for line in pieces[70:200])]
    write("train", text, text)
    folder = run(f"--trainpref train --spm-model {golden}/spm.model")
    assert "<2xx>" in Dictionary.load(folder / "dict.en.txt").symbols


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


def test_a_data_bins_sentencepiece_model_cannot_change(toy_text):
    folder = run(f"--trainpref {toy_text}/train --spm-vocab-size 60 --joined-dictionary")
    run(f"--trainpref {toy_text}/train --spm-vocab-size 61 --joined-dictionary --destdir other")
    given = f"--joined-dictionary --srcdict {folder}/dict.en.txt --spm-model other/spm.en.model"
    with pytest.raises(DataError, match=r"spm\.en\.model exists and would change") as error:
        run(f"--testpref {toy_text}/test {given}")
    remedy = re.search(r"keep it with (.*)\.$", str(error.value))[1]
    run(f"--testpref {toy_text}/test {given} {remedy}")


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
        ("--testpref empty", DataError, "empty.en is empty"),
        ("--spm-vocab-size 9000", ConfigError, r"more than this text can fill. Use \d+ or less"),
        ("--spm-vocab-size 5", ConfigError, r"cannot hold this text's characters. Use \d+ or more"),
        ("--spm-model train.en", DataError, "not a sentencepiece model"),
        ("--spm-model empty.en", DataError, "not a sentencepiece model"),
        ("--srcdict train.en", DataError, "line 1: expected 'symbol count'"),
        ("--srcdict empty.en", DataError, "is empty"),
        ("--dataset-impl raw", ConfigError, "--dataset-impl 'raw': .* not supported; use mmap"),
        ("--dataset-impl huffman", ConfigError, "'huffman': .* not supported"),
        ("--testpref uneven --spm-vocab-size 9000", DataError, "uneven.en has 2 lines"),
        ("--trainpref empty", DataError, "empty.en is empty"),
        ("--trainpref train,train", DataError, "Only --validpref and --testpref take a comma"),
        ("--spm-vocab-size 2000000000", ConfigError, "less than or equal to 1000000"),
        ("--padding-factor 1000000000", ConfigError, "less than or equal to 65536"),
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


@pytest.mark.parametrize("flags", ["", "--spm-vocab-size 20 --spm-sample-lines 1000"])
def test_memory_does_not_grow_with_the_corpus(small_blocks, flags):
    peaks = []
    for lines in (4_000, 24_000):
        generator = random.Random(0)
        text = [" ".join(generator.choices("abcdefgh", k=4)) for _ in range(lines)]
        write("train", text, text)
        tracemalloc.start()
        run(f"--trainpref train --destdir {lines} {flags}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("impl", ["lazy", "cached"])
def test_the_older_format_and_the_log_equal_fairseqs(golden, impl):
    expected = golden / "a" / "data-bin-lazy"
    Path("text").symlink_to(golden / "text")
    folder = run(
        f"--testpref text/test.spm --srcdict {expected}/dict.en.txt --joined-dictionary "
        f"--dataset-impl {impl} --destdir a/data-bin-lazy",
        "-s en -t de",
    )
    assert contents(folder) == contents(expected)
    ours, theirs = ((f / "preprocess.log").read_text().splitlines() for f in (folder, expected))
    assert ours == theirs[1:]  # fairseq starts with a dump of its flags


@pytest.mark.parametrize("flags", ["", "--joined-dictionary --spm-vocab-size 70"])
def test_workers_and_block_sizes_change_no_byte(toy_text, monkeypatch, request, flags):
    flags += f" --trainpref {toy_text}/train --validpref {toy_text}/valid"
    expected = contents(run(f"{flags} --destdir whole"))
    request.getfixturevalue("small_blocks")
    monkeypatch.setattr(mtdist.data.databin.text_files, "_MAX_WORKER_SYMBOLS", 60)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    for workers in (1, 2, 5):
        assert contents(run(f"{flags} --destdir {workers} --workers {workers}")) == expected
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("languages", "prefix", "names"),
    [
        ("-s en -t xx", "train", ["dict.en.txt", "train.en-xx.en.bin", "train.en-xx.en.idx"]),
        ("-s en", "train", ["dict.en.txt", "train.en-None.en.bin", "train.en-None.en.idx"]),
        ("", "train.en", ["dict.txt", "train.bin", "train.idx"]),
    ],
)
def test_only_the_source_is_written_under_fairseqs_names(languages, prefix, names):
    Path("train.en").write_text("b a a\n")
    folder = run(f"--only-source --trainpref {prefix}", languages)
    assert sorted(contents(folder)) == names
    model_tokenizer = NativeTokenizer(
        *(TextPipeline(code, Dictionary([])) for code in ("en", "xx"))
    )
    data = DataBin(DataBinConfig(data=folder), model_tokenizer)
    source, target = data.open_sides("train")
    assert (source[0].tolist(), target) == ([5, 4, 4, 2], None)


def test_a_language_code_may_hold_dots():
    write("train", ["a b"], ["c"], ("en", "bpe.en"))
    folder = run("--trainpref train --validpref train", "-s en -t bpe.en")
    assert sentences(folder) == [["a b"], ["c"]]
    with pytest.raises(DataError, match=r"dict\.bpe\.en\.txt exists and would change"):
        run(f"--trainpref train --tgtdict {folder}/dict.en.txt", "-s en -t bpe.en")


def test_dictionaries_alone():
    write("train", ["b a a"], ["c", "c"])
    folder = run("--trainpref train --validpref absent --dict-only --padding-factor 1")
    assert contents(folder) == {"dict.en.txt": b"a 2\nb 1\n", "dict.xx.txt": b"c 2\n"}


def test_the_destination_may_hold_the_text_and_the_dictionaries():
    write("train", ["a b"], ["c"])
    Path("dict.en.txt").write_text("b 1\n")
    before = contents(Path())
    run("--trainpref train --srcdict dict.en.txt --destdir .")
    assert before.items() < contents(Path()).items()
    assert sentences(Path()) == [["<unk> b"], ["c"]]


def test_a_given_dictionary_replaces_another_only_with_all_its_data():
    write("train", ["a b"], ["c"])
    Path("other").write_text("b 1\n")
    folder = run("--trainpref train --validpref train")
    with pytest.raises(DataError, match=r"dict\.en\.txt exists and would change"):
        run("--trainpref train --srcdict other")
    run("--trainpref train --validpref train --srcdict other")
    assert sentences(folder, "valid") == [["<unk> b"], ["c"]]


@pytest.mark.parametrize("flags", ["", "--spm-vocab-size 60"])
def test_text_as_people_have_it_gives_the_data_of_clean_text(toy_text, small_blocks, flags):
    expected = contents(run(f"--trainpref {toy_text}/train --destdir clean {flags}"))
    source, target = ((toy_text / f"train.{side}").read_text() for side in ("en", "xx"))
    strays = itertools.cycle(" \r \u2028 \x85 \x0c \0 \t")
    source = "".join(next(strays) if letter == " " else letter for letter in source)
    Path("odd.en.gz").write_bytes(
        gzip.compress(source.replace("\n", "\r\n\ufeff").encode("utf-16"))
    )
    Path("odd.xx").write_bytes(target.replace("\n", "\r")[:-1].encode("utf-8-sig"))
    assert contents(run(f"--trainpref odd --destdir odd --workers 2 {flags}")) == expected


def test_a_fault_deep_in_the_text_leaves_no_file_and_no_worker(small_blocks):
    write("train", ["some text"] * 3000, ["more text"] * 3000)
    Path("train.xx").write_bytes(b"more text\n" * 2999 + b"Gr\xf6\xdfe\n")
    with pytest.raises(DataError, match=r"train\.xx, line 3000: not valid utf-8"):
        run("--trainpref train --workers 2")
    assert not Path("data-bin").exists()
    assert not multiprocessing.active_children()
    assert sentences(run("--trainpref train --encoding cp1252"))[1][-1] == "Gr\u00f6\u00dfe"


def test_empty_long_and_control_lines_are_kept_and_counted(caplog):
    text = ["", "a " * 1024, " ", "a </s> <unk> a"]
    write("train", text, ["b"] * 4)
    assert sentences(run("--trainpref train"))[0] == ["", text[1].strip(), "", "a <unk> <unk> a"]
    assert "train.en has 2 empty lines, and 1 of more than 1024 tokens" in caplog.text
    assert "train.en spells <s>, </s> or <pad> 1 times" in caplog.text
    assert "1032 tokens, 0.0969% replaced" in Path("data-bin/preprocess.log").read_text()


@pytest.mark.parametrize(
    ("known", "text", "message"),
    [
        ("\u2581a \u2581b c", "a bc", "67% of .* holds sentencepiece subwords, but .*--spm-model"),
        (
            "a b@@ c",
            "a " * 18 + "bc",
            r"5% of .* holds BPE \(@@\) subwords, but the text has whole",
        ),
        ("a bc", "a b@@ c", r"50% of .* holds whole words, but the text has BPE"),
        ("a b c", "x y z", "75% of .* another language"),
        ("a b c", "a " * 18 + "z", "^$"),
    ],
)
def test_unknowns_get_their_likely_cause(caplog, known, text, message):
    Path("dict").write_text("".join(f"{symbol} 1\n" for symbol in known.split()))
    Path("test.en").write_text(text)
    with caplog.at_level(logging.WARNING):
        run("--only-source --testpref test --srcdict dict")
    assert re.search(message, caplog.text)


def test_a_given_model_that_respells_or_splits_twice_is_named(toy_text, caplog):
    sentencepiece.SentencePieceTrainer.train(
        input=toy_text / "train.en", model_prefix="nfkc", vocab_size=50, minloglevel=2
    )
    write("train", ["the ca@@ t"], ["the \uff41"])
    run("--trainpref train --spm-model nfkc.model")
    assert "train.en is in BPE (@@) subwords already" in caplog.text
    assert r"respells train.xx, '\uff41' as 'a'" in caplog.text


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize("size", [5, 9000])
def test_the_vocabulary_size_that_an_error_offers_works(toy_text, kind, size):
    flags = f"--trainpref {toy_text}/train --joined-dictionary --spm-model-type {kind}"
    with pytest.raises(ConfigError, match=r"Use \d+ or") as error:
        run(f"{flags} --spm-vocab-size {size}")
    offered = int(re.search(r"Use (\d+)", str(error.value))[1])
    model = SentencePieceModel.load(run(f"{flags} --spm-vocab-size {offered}") / "spm.en.model")
    assert len(model.symbols) == offered - 3


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--joined-dictionary --thresholdtgt 2", "a joined dictionary follows --thresholdsrc"),
        ("--srcdict d --nwordssrc 9", "--nwordssrc has no effect on a given dictionary"),
        ("--only-source --tgtdict d", "--tgtdict has no effect with --only-source"),
        ("--joined-dictionary --thresholdsrc 0 --nwordssrc 9 --nwordstgt 9", "^$"),
    ],
)
def test_a_flag_without_effect_gets_a_note(caplog, flags, note):
    write("train", ["a a"], ["a a"])
    Path("d").write_text("a 1\n")
    with caplog.at_level(logging.WARNING):
        run(f"--trainpref train {flags}")
    assert re.search(note, caplog.text)


@pytest.mark.parametrize("flags", ["", "--dataset-impl lazy", "--spm-vocab-size 60"])
@pytest.mark.parametrize("ends", [("\n", ""), ("\n", " \r\n" * 900)], ids=["source", "both"])
def test_blank_last_lines_give_the_clean_data(toy_text, small_blocks, flags, ends):
    for side, end in zip(("en", "xx"), ends, strict=True):
        Path(f"odd.{side}").write_text((toy_text / f"train.{side}").read_text() + end)
    expected = run(f"--trainpref {toy_text}/train --validpref {toy_text}/train {flags}")
    found = run(f"--trainpref odd --validpref odd --destdir odd {flags}")
    assert contents(found) == contents(expected)
    sizes = [
        re.findall(r"\d+ sents.*", (f / "preprocess.log").read_text()) for f in (found, expected)
    ]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("flags", "victim"),
    [
        ("--trainpref train --srcdict other", "dict.en.txt"),
        ("--trainpref train", "train.en-xx.en.bin"),
        ("--only-source --trainpref preprocess -s log", "preprocess.log"),
    ],
)
def test_an_input_or_a_users_file_is_never_replaced(flags, victim):
    write("train", ["a b"], ["c"])
    Path("other").write_text("b 1\n")
    Path(victim).write_text("mine 1\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises((DataError, ConfigError), match=re.escape(victim)):
        run(f"{flags} --destdir .")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_given_dictionaries_in_the_destination_stay_as_they_are():
    write("train", ["a b"], ["c"])
    folder = run("--trainpref train")
    source, target = folder / "dict.en.txt", folder / "dict.xx.txt"
    source.write_bytes(saved := source.read_bytes().replace(b"\n", b"\r\n"))
    run(f"--trainpref train --srcdict {source} --tgtdict {target}")
    with pytest.raises(ConfigError, match="which this command reads"):
        run(f"--trainpref train --srcdict {target} --tgtdict {source}")
    assert source.read_bytes() == saved


@pytest.mark.parametrize(
    ("path", "mode", "expected"),
    [("text", 0o755, 0o044), ("text", 0o700, 0), ("text/train.xx", 0o640, 0o040)],
)
def test_a_data_bin_is_as_private_as_its_text(request, path, mode, expected):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    Path("text").mkdir()
    write("text/train", ["a b"], ["c"])
    earlier = run("--trainpref text/train --destdir earlier")
    Path(path).chmod(mode)
    new = run("--trainpref text/train")
    run("--trainpref text/train --destdir earlier")
    made = [new, *(folder / name for folder in (new, earlier) for name in contents(folder))]
    assert {path.stat().st_mode & 0o066 for path in made} == {expected}
