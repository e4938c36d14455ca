import gc
import json
import re
import shutil
import sys
import weakref
from pathlib import Path

import pytest
from sacrebleu import corpus_bleu, corpus_chrf

import mtdist
from mtdist import ConfigError, DataError
from mtdist.metrics import evaluation_sets, significance
from tests.support.decoding import run

SOURCES = ["The dog sees a cat.", "A man runs home.", "It rains all day.", "We like the garden."]
REFERENCES = [
    "Der Hund sieht eine Katze.",
    "Ein Mann läuft nach Hause.",
    "Es regnet den ganzen Tag.",
    "Wir mögen den Garten sehr.",
]
GOOD = [*REFERENCES[:2], "Es regnet den Tag.", "Wir mögen den Garten."]
BAD = ["Der Hund sieht eine Maus.", "Ein Mann.", "Regen.", "Wir"]
EN_DE = {"source_lang": "en", "target_lang": "de"}
SHORT = {"max_len_b": 6, "beam": 1}


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(significance, "_RESAMPLES", 30)
    for name, lines in {
        "test.en": SOURCES,
        "test.de": REFERENCES,
        "good": GOOD,
        "bad": BAD,
    }.items():
        write(name, lines)


@pytest.fixture
def model(unbroken):
    """Its name does not show that it is a model."""
    return shutil.copy(unbroken / "checkpoint_last.safetensors", "model.txt")


@pytest.fixture
def loaded(monkeypatch):
    """Return a list with an item for each model that is loaded, which must be the only one."""
    translators, load = [], mtdist.Translator.__init__

    def record(self, *arguments, **options):
        assert not any(earlier() for earlier in translators)
        translators.append(weakref.ref(self))
        load(self, *arguments, **options)

    monkeypatch.setattr(mtdist.Translator, "__init__", record)
    return translators


def test_files_and_lists_get_sacrebleus_scores_and_nothing_is_printed(capsys):
    (result,) = mtdist.evaluate([Path("bad"), GOOD], "test", **EN_DE)
    assert [system.name for system in result.systems] == ["bad", "system 2"]
    for system, lines in zip(result.systems, (BAD, GOOD), strict=True):
        assert system.bleu.score == corpus_bleu(lines, [REFERENCES]).score
        assert system.chrf.score == corpus_chrf(lines, [REFERENCES], word_order=2).score
    assert (result.lines, result.seen_lines, result.unseen) == (4, None, None)
    assert mtdist.evaluate({"bad": BAD, "system 2": "good"}, ["test"], **EN_DE) == [result]
    assert capsys.readouterr() == ("", "")


def test_the_table_has_scores_marks_and_signatures():
    write("two\nlines", BAD)
    title, header, first, second, third, caveat, bleu, chrf, _, legend = run(
        "evaluate", "bad good", Path("two\nlines"), "--test-file test -s en -t de"
    )
    assert title == "test en-de: 4 lines"
    assert header.split() == "system BLEU 95% CI p chrF++ 95% CI p".split()
    assert first.split()[:2] == ["bad", f"{corpus_bleu(BAD, [REFERENCES]).score:.2f}"]
    assert (second.count("0.0323*"), third.count("1.0000"), third.count("*")) == (2, 2, 0)
    assert third.startswith("  'two\\nlines'")
    assert "fewer than 30 lines" in caveat
    assert "|tok:13a|" in bleu
    assert "|nw:2|" in chrf
    assert "p < 0.05" in legend


@pytest.mark.no_fork
def test_json_stands_alone_on_standard_output_and_torch_stays_out(processes):
    program = "import sys, mtdist.cli.main as m; m.main(); assert 'torch' not in sys.modules"
    flags = "evaluate bad /dev/stdin --test-file test -s en -t de --json".split()
    piped = Path("good").read_bytes()
    result = processes.start(sys.executable, "-c", program, *flags, stdin=piped).finish()
    (test_set,) = json.loads(result.stdout)["test_sets"]
    assert test_set["systems"][1]["bleu"]["score"] == corpus_bleu(GOOD, [REFERENCES]).score
    assert re.fullmatch(r"[^\n]* scoring test en-de\n", result.stderr)


def test_lines_that_training_has_seen_are_counted_and_the_others_scored_apart():
    write("one.en", ["Other text.", "The  dog sees a cat.", "Rain."])
    write("one.de", ["Anderer Text.", "Anders übersetzt.", SOURCES[2]])
    write("two.en", [SOURCES[1], SOURCES[3].upper()])
    write("two.de", REFERENCES[1::2])
    (result,) = mtdist.evaluate("good", "test", train_file=["one", "two"], **EN_DE)
    assert result.seen_lines == 2
    assert result.unseen[0].bleu.score == corpus_bleu(GOOD[2:], [REFERENCES[2:]]).score
    assert result.systems[0].bleu.score == corpus_bleu(GOOD, [REFERENCES]).score

    command = "evaluate", "good --test-file test -s en -t de --train-file"
    lines = run(*command, "one")
    assert lines[0] == "test en-de: 4 lines, 1 (25%) with a source in the training text"
    assert lines[4] == "test en-de: the 3 unseen lines"
    assert not any("unseen" in line for line in run(*command, "test"))


def test_one_file_covers_several_test_sets_with_missing_sides():
    write("more.en", [SOURCES[0], "No reference.", "", SOURCES[1]])
    write("more.de", [REFERENCES[0], "", "Keine Quelle.", REFERENCES[1]])
    lines = [*BAD, REFERENCES[0], "Keine Referenz.", "", REFERENCES[1]]
    first, second = mtdist.evaluate(write("both", lines), ["test", "more"], **EN_DE)
    assert first.systems[0].bleu.score == corpus_bleu(BAD, [REFERENCES]).score
    assert (second.lines, second.skipped_rows, second.systems[0].chrf.score) == (2, 2, 100)


def test_the_script_chooses_the_tokenizer_and_accents_are_unified():
    write(
        "test.xx",
        references := ["狗看见一只猫。", "一个人跑回家。", "整天下雨。", "我们喜欢花园。"],
    )
    lines = [line[1:] for line in references]
    for named, used in ((None, "zh"), ("char", "char")):
        (result,) = mtdist.evaluate([lines], "test", lang_pairs="en-xx", sacrebleu_tokenizer=named)
        assert result.systems[0].bleu.score == corpus_bleu(lines, [references], tokenize=used).score
        assert f"|tok:{used}|" in result.systems[0].bleu.signature
    loose = [line.replace("ä", "a\u0308") for line in REFERENCES]
    assert mtdist.evaluate([loose], "test", **EN_DE)[0].systems[0].chrf.score == 100


def test_models_score_as_their_saved_translations_do(model, toy_text, loaded):
    tests = [toy_text / "test", toy_text / "test"]
    gc.disable()  # a model's memory must be free without waiting for a collection
    try:
        results = mtdist.evaluate(
            [model, f"{model}:{model}"], tests, save_translations="out", **SHORT
        )
    finally:
        gc.enable()
    assert len(loaded) == 2
    assert len(list(Path("out").iterdir())) == 4
    lines = mtdist.Translator(model, **SHORT).translate(
        (toy_text / "test.en").read_text().splitlines()
    )
    assert Path("out/1-model.test2.en-xx.txt").read_text().splitlines() == lines
    (expected,) = mtdist.evaluate({model: "out/1-model.test.en-xx.txt"}, tests[0], s="en", t="xx")
    assert results[0].systems[0] == results[1].systems[0] == expected.systems[0]
    assert results[0].systems[1].chrf.score == expected.systems[0].chrf.score > 0


def test_a_fairseq_checkpoint_is_a_model_too(golden):
    folder = next(golden.glob("*/checkpoint_last.pt")).parent
    (result,) = mtdist.evaluate(
        folder / "checkpoint_last.pt", "test", data=folder / "data-bin", **SHORT
    )
    assert result.lines == 4


def test_each_model_is_scored_on_its_directions_that_the_corpus_holds(
    model, in_process, toy_text, monkeypatch
):
    for code in ("xx", "yy", "zz"):
        shutil.copy(toy_text / "train.xx", f"train.{code}")
    shutil.copy(toy_text / "train.en", "train.en")
    flags = (
        "train --lang-pairs en-xx,en-yy,en-zz --max-update 1 --disable-validation "
        "--encoder-layers 1 --decoder-layers 1 --max-tokens 200"
    )
    in_process.train(*flags.split()).finish()
    multilingual = "checkpoints/checkpoint_last.pt"
    write("test.xx", REFERENCES)
    write("test.yy", REFERENCES)

    asked, translate = [], mtdist.Translator._translate_in_order

    def record(self, lines, pair, **options):
        asked.append(pair.target)
        return translate(self, lines, pair, **options)

    monkeypatch.setattr(mtdist.Translator, "_translate_in_order", record)

    def list_systems(*systems, **options):
        results = mtdist.evaluate(systems, "test", **SHORT, **options)
        return {r.target_lang: [system.name for system in r.systems] for r in results}

    assert list_systems(model, multilingual) == {"xx": [model, multilingual], "yy": [multilingual]}
    assert list_systems(multilingual, "good", target_lang="yy") == {"yy": [multilingual, "good"]}
    assert asked == ["xx", "xx", "yy", "yy"]


@pytest.mark.parametrize(
    ("systems", "options", "error", "message"),
    [
        (["short"], {}, DataError, "short has 3 lines, but test en-xx has 4 rows"),
        (["~missing"], {}, DataError, "Cannot read ~missing: No such file"),
        (["model.txt:missing"], {}, DataError, "Cannot read the checkpoint missing"),
        (["cut"], {}, DataError, "cut is damaged"),
        (["."], {}, DataError, "is a folder. Name a checkpoint"),
        ([[*BAD[:3], None]], {}, TypeError, "system 2 should be a path, or a list"),
        ([], {"train_file": "missing"}, mtdist.MtdistError, "missing"),
        ([], {"lang_pairs": "en-de"}, DataError, "translates en-xx, but the test sets are en-de"),
        ([], {"lang_pairs": "en-de,en-xx"}, DataError, "No model translates en-de"),
        ([], {"lang_pairs": "en-xx", "t": "xx"}, ConfigError, "not both"),
        ([], {"save_translations": "good"}, DataError, "Cannot write to good"),
        (["1-model.test.en-xx.txt"], {"save_translations": "."}, ConfigError, "would replace"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(model, loaded, systems, options, error, message):
    write("test.xx", REFERENCES)
    write("short", BAD[:3])
    write("1-model.test.en-xx.txt", BAD)
    Path("cut").write_bytes(Path(model).read_bytes()[:-100])
    with pytest.raises(error, match=message):
        mtdist.evaluate([model, *systems], "test", **options)
    assert not loaded


def test_a_test_set_needs_languages_some_pairs_and_not_too_many(monkeypatch):
    with pytest.raises(ConfigError, match="test needs its languages: give -s and -t"):
        mtdist.evaluate("good", "test", source_lang="en")
    write("test.xx", [""] * 4)
    with pytest.raises(DataError, match="test en-xx has no row with both sides"):
        mtdist.evaluate("good", "test", lang_pairs="en-xx")
    monkeypatch.setattr(evaluation_sets, "MAX_PAIRS", 3)
    with pytest.raises(DataError, match="test en-de has over 3 rows"):
        mtdist.evaluate("good", "test", **EN_DE)


def test_a_shifted_test_corpus_is_refused(test_data):
    sources, references = (
        (test_data / f"ntrex/newstest2019-{name}.txt").read_text().splitlines()
        for name in ("src.eng", "ref.deu")
    )
    write("test.en", sources[:300])
    write("test.de", references[1:301])
    with pytest.raises(DataError, match="--no-alignment-check"):
        mtdist.evaluate([["Ja."] * 300], "test", **EN_DE)
    assert mtdist.evaluate([["Ja."] * 300], "test", no_alignment_check=True, **EN_DE)
