"""These tests cover how a run from text is validated, how its log ends, and what it returns."""

import logging
import re
import shlex
import shutil
from dataclasses import FrozenInstanceError
from statistics import fmean

import pytest
from matplotlib.colors import to_hex
from sacrebleu import corpus_bleu, corpus_chrf

from mtdist import TrainResult, Translator, load_config
from mtdist.cli.main import main
from mtdist.diagnostics.plots.figure import draw
from mtdist.diagnostics.plots.inputs import Record, Run, read_input
from mtdist.training.reports.expected_time import ExpectedTime
from mtdist.training.result import (
    RESULT_FILE_VARIABLE,
    read_result,
    reserve_result_file,
    write_result,
)
from mtdist.training.train_state import StepStats, TrainState
from tests.support.in_process import InProcessRuns
from tests.support.runs import RECIPE, finish, last_checkpoint, records

SEARCH = {"beam": 1, "max_len_a": 1, "max_len_b": 2}
TINY = (
    *("--encoder-layers", 1, "--decoder-layers", 1, "--encoder-embed-dim", 32, "--cpu"),
    *("--precision", "fp32", "--max-tokens", 300, "--noise-share", 0, "--optimizer", "adam"),
    *("--eval-bleu-args", '{"beam": 1, "max_len_a": 1, "max_len_b": 2}', "--lr", 0.02),
    *("--micro-batches-per-update", 1, "--dropout", 0),
)
FLAGS = (
    *("train", "--lang-pairs", "en-xx,en-zh", *TINY, "--max-update", 80, "--save-dir", "my run"),
    *("--valid-file", "dev", "--valid-file", "old", "--test-file", "it's"),
    *("--validate-interval", 99, "--validate-interval-updates", 40, "--no-alignment-check"),
)
SEEN, UNSEEN = 4, 8


def write_corpus(prefix, pairs):
    sources, targets = zip(*pairs, strict=True)
    chinese = ["".join(chr(0x4E00 + len(word)) for word in line.split()) for line in targets]
    for language, lines in (("en", sources), ("xx", targets), ("zh", chinese)):
        prefix.with_suffix(f".{language}").write_text("".join(f"{line}\n" for line in lines))


def write_corpora(folder, toy_text):
    """Write `train`, `old` from its lines, `it's` from new lines, and `dev` from both.

    The new lines end with a sentence whose translation is cut, and with a line of two sentences.
    """
    sides = ((toy_text / f"train.{side}").read_text().splitlines() for side in ("en", "xx"))
    pairs = list(dict(zip(*sides, strict=True)).items())
    new = [(f"{source}\x1b", target) for source, target in pairs[150 : 150 + UNSEEN - 2]]
    new.append(tuple(" ".join(side).replace(".", "") for side in zip(*pairs[160:170], strict=True)))
    new.append(tuple(map(" ".join, zip(*pairs[170:172], strict=True))))
    write_corpus(folder / "train", pairs[:150])
    write_corpus(folder / "old", pairs[:3])
    write_corpus(folder / "dev", pairs[:SEEN] + new)
    write_corpus(folder / "it's", new)


@pytest.fixture(scope="module")
def run(toy_text, tmp_path_factory):
    """Return the runs of a folder in which a model of two pairs was trained, and that log."""
    runs = InProcessRuns(tmp_path_factory.mktemp("judging"), None)
    write_corpora(runs.folder, toy_text)
    return runs, runs.train(*FLAGS).finish().stdout


def read_side(runs, name):
    return (runs.folder / name).read_text().splitlines()


def latest(runs, event, save_dir="my run"):
    return {record["split"]: record for record in records(runs.folder / save_dir, event)}


def read_ending(log):
    lines = log.partition("done training in")[2].splitlines()
    return [line.split(" | ", 3)[3] for line in lines if "reports.closing" in line]


def test_validation_scores_what_translate_writes(run):
    runs, _ = run
    translator = Translator(runs.folder / "my run/checkpoint_last.pt", cpu=True, **SEARCH)
    for target, tokenizer in (("xx", "13a"), ("zh", "zh")):
        found = translator.translate(read_side(runs, "dev.en"), target_lang=target)
        references = read_side(runs, f"dev.{target}")
        scores = latest(runs, "valid")[f"dev/en-{target}"]
        for prefix, start in (("", SEEN), ("all_", 0)):
            sides = found[start:], [references[start:]]
            assert scores[f"{prefix}bleu"] == corpus_bleu(*sides, tokenize=tokenizer).score
            assert scores[f"{prefix}chrf"] == corpus_chrf(*sides).score
        assert scores["chrf"] != scores["all_chrf"]
    assert scores["bleu"] > 0  # which 13a would not give for Chinese


def test_the_best_checkpoint_is_tested_and_not_the_last(run, tmp_path):
    """The test set holds the unseen lines of `dev`, so it must get their scores."""
    runs = InProcessRuns(shutil.copytree(run[0].folder, tmp_path / "copy", symlinks=True), None)
    best = last_checkpoint(runs.folder / "my run", "checkpoint_best").training.train_state
    log = runs.train(*FLAGS, "--max-update", 83, "--lr", 50).finish().stdout
    test, expected = latest(runs, "test")["it's"], best["latest_scores"]["dev"]
    assert (test["num_updates"], test["loss"]) == (best["num_updates"], expected["loss"])
    assert latest(runs, "valid")["dev"]["loss"] > expected["loss"]
    assert read_ending(log) == read_ending(run[1])


def test_the_mean_over_pairs_on_unseen_lines_chooses_the_best_checkpoint(run):
    runs, log = run
    scores = latest(runs, "valid")
    for metric in ("loss", "chrf", "all_loss"):
        assert scores["dev"][metric] == fmean(scores[f"dev/en-{t}"][metric] for t in ("xx", "zh"))
    assert (scores["dev"]["lines"], scores["dev"]["all_lines"]) == (2 * UNSEEN, 2 * (SEEN + UNSEEN))
    assert scores["dev"]["loss"] != scores["dev"]["all_loss"]
    best = max(r["chrf"] for r in records(runs.folder / "my run", "valid") if r["split"] == "dev")
    assert last_checkpoint(runs.folder / "my run", "checkpoint_best").training.score.value == best
    assert re.match(f"best chrF {best:.2f}.* 16 lines of dev .* not seen", read_ending(log)[0])


def test_a_set_that_training_has_seen_whole_is_scored_and_says_so(run):
    runs, log = run
    scores = latest(runs, "valid")["old"]
    assert (scores["lines"], scores["loss"]) == (0, scores["all_loss"])
    assert re.search(r"old +no unseen lines; BLEU .* on 6 lines in all", log)


def test_each_set_and_pair_is_plotted_by_name(run):
    figure = draw({"run": read_input(run[0].folder / "my run")}, "updates")
    names = [f"{name}{pair}" for name in ("dev", "old") for pair in ("", "/en-xx", "/en-zh")]
    assert [text.get_text() for text in figure.legends[0].texts][3:9] == names
    chrf = next(axes for axes in figure.axes if "chrF" in axes.get_title())
    assert len({line.get_color() for line in chrf.lines if line.get_marker() == "o"}) == 4


def test_more_sets_than_there_are_colours_can_be_told_apart():
    found = [Record(event="valid", time=0, num_updates=1, split=f"{n}", loss=1) for n in range(25)]
    (axes,) = draw({"run": Run(0, found)}, "updates").axes
    assert len({(to_hex(line.get_color()), line.get_marker()) for line in axes.lines}) == 25


def test_the_log_begins_with_the_shares_of_an_epoch_and_one_forecast(run):
    _, log = run
    assert re.search(r"epoch reads 300 pairs:\n.* 50.0%  train: 150 en-xx pairs\n.* 50.0%", log)
    assert "validation set dev: 12 en-xx, 12 en-zh pairs" in log
    assert log.count("expected time: about") == 1


def test_the_log_ends_with_samples_and_commands_that_run(run, monkeypatch, capsys):
    runs, log = run
    assert "\x1b" not in log
    assert re.search(r"source \(en\): +.*\\x1b\n.*translation \(xx\).*\n.*reference", log)
    commands = [line.partition(": ")[2] for line in read_ending(log) if line.startswith("to ")]
    translate, evaluate, _ = map(shlex.split, commands)
    monkeypatch.chdir(runs.folder)
    for arguments in ([*translate, "-i", "old.en", "-o", "old.out"], evaluate):
        monkeypatch.setattr("sys.argv", arguments)
        main()
    assert len(read_side(runs, "old.out")) == 3
    score = latest(runs, "test")["it's/en-zh"]["bleu"]
    assert f"{score:.2f}" in capsys.readouterr().out


def test_a_finished_run_ends_alike_when_it_is_run_again(run):
    runs, log = run
    assert read_ending(runs.train(*FLAGS).finish().stdout) == read_ending(log)


@pytest.mark.parametrize(
    ("flags", "checkpoint", "sets"),
    [
        ({"no_save": True, "valid_file": "dev"}, None, ["dev", "old"]),
        ({"disable_validation": True}, "checkpoint_last.safetensors", ["old"]),
    ],
)
def test_a_run_without_a_best_checkpoint_is_still_tested(
    in_process, toy_text, flags, checkpoint, sets
):
    write_corpora(in_process.folder, toy_text)
    shape = {"encoder_layers": 1, "decoder_layers": 1, "encoder_embed_dim": 16, "cpu": True}
    options = {"data": "train", "s": "en", "t": "xx", "test_file": "old", "noise_share": 0}
    result = in_process.call(**options, **shape, **flags, max_update=1, eval_bleu_args=SEARCH)
    assert (result.checkpoint and result.checkpoint.name, list(result.scores)) == (checkpoint, sets)
    assert "all_chrf" in result.scores["old"]


def test_train_returns_the_best_checkpoint_from_before_a_resume(in_process):
    options = {"data": in_process.data, "valid_subset": "valid,test"}
    first = in_process.call(RECIPE, **options, max_update=4)
    expected = latest(in_process, "valid", "checkpoints")
    assert str(first.checkpoint) == "checkpoints/checkpoint_best.safetensors"
    assert first.scores == {
        name: {metric: record[metric] for metric in ("loss", "nll_loss", "ppl", "bleu", "chrf")}
        for name, record in expected.items()
    }
    assert in_process.call(RECIPE, **options, max_update=6, lr=5, no_save=True) == TrainResult(
        None, first.scores
    )
    assert in_process.call(RECIPE, **options, max_update=6, lr=5) == first
    assert latest(in_process, "valid", "checkpoints")["valid"]["loss"] > expected["valid"]["loss"]
    with pytest.raises(FrozenInstanceError):
        first.checkpoint = None


def test_the_result_arrives_although_temporary_files_were_cleared_during_the_run(monkeypatch):
    with reserve_result_file() as path:
        monkeypatch.setenv(RESULT_FILE_VARIABLE, str(path))
        path.parent.rmdir()
        write_result(result := TrainResult(None, {"valid": {"bleu": 1.5}}))
        assert read_result(path) == result


def test_a_data_bin_has_no_sentences_to_split(in_process):
    assert "for training from text" in in_process.alone("--no-sentence-split").finish(2).stderr


@pytest.mark.parametrize(
    ("options", "updates", "phrases"),
    [
        ({"max_epoch": 30}, 50, ["about 60 min for the whole run\n"]),
        ({"max_epoch": 30, "validate_interval": 10}, 50, ["about 51 min for the whole run"]),
        ({"max_epoch": 30, "max_update": 2000}, 1500, ["about 10 min more\n"]),
        ({"max_epoch": 30, "stop_time_hours": 0.5}, 50, ["about 30 min for the whole run"]),
        ({"max_update": 10**6, "patience": 3}, 50, ["13.9 days", "or less", "--stop-time-hours"]),
        ({"max_epoch": 30, "rdrop_alpha": 1, "rdrop_start": 0.7}, 50, ["about 75 min"]),
        ({}, 50, ["about 2 min for each epoch"]),
    ],
)
def test_the_expected_time_counts_validations_and_every_limit(caplog, options, updates, phrases):
    """An update takes a second, an epoch has 100, and a validation takes 20 seconds."""
    caplog.set_level(logging.INFO)
    state = TrainState(None, updates // 100 + 1, 0, updates % 100 / 100, updates, updates)
    expected = ExpectedTime(load_config(data=".", **options), state, 3000, search_seconds=10)
    steps = [StepStats(tokens=100, batches=1, seconds=s) for s in [30, 5, *[1] * 48]]
    assert not expected.log_if_known(steps[:5], 100)
    assert expected.log_if_known(steps, 100)
    assert [phrase for phrase in phrases if phrase not in caplog.text] == []


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["pytorch_ddp", "fully_sharded"])
def test_two_nodes_score_and_end_as_one_does(runs, run, toy_text, backend):
    write_corpora(runs.folder, toy_text)
    trained = run[0].folder / "my run/checkpoint_best.pt"
    flags = (*FLAGS, "--finetune-from-model", trained, "--lr", 0, "--max-update", 2)
    flags += ("--max-tokens-valid", 100)
    alone = InProcessRuns(runs.folder, None).train(*flags).finish()
    flags += ("--ddp-backend", backend)
    nodes = [
        runs.processes.mtdist("train", *flags, *runs.rendezvous(r), "--save-dir", f"node {r}")
        for r in (0, 1)
    ]
    for rank, node in enumerate(finish(nodes)):
        expected = [line.replace("my run", f"node {rank}") for line in read_ending(alone.stdout)]
        assert read_ending(node.stdout) == expected != []
