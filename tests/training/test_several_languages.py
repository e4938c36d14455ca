"""Every command gives a model of several targets its tag, and fine-tuning from text keeps them."""

import shutil
from dataclasses import replace

import pytest

import mtdist
from mtdist import ConfigError, DataError, load_config
from mtdist.checkpoint.file import read_checkpoint, write_checkpoint
from mtdist.cluster.placement import Placement
from mtdist.config.sections.data import DataConfig
from mtdist.decoding.models import read_model_tokenizer
from mtdist.interop.loading import load_checkpoint
from mtdist.training.data import TrainingData
from mtdist.training.from_text.prepare import prepare_run
from tests.support.decoding import column, run
from tests.support.exports import random_checkpoint, run_export, run_python
from tests.support.multilingual import QUICK, SENTENCES, TARGETS, train_multilingual
from tests.support.runs import last_checkpoint

ONE_UPDATE = (*QUICK, "--no-alignment-check", "--max-update", 1)


@pytest.fixture
def model(toy_text, tmp_path, monkeypatch):
    trained = train_multilingual(toy_text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return trained


@pytest.fixture
def data_bin(model, tmp_path):
    """Return a data-bin of en-yy, made with the model's dictionary. Its text spells tags."""
    for code in ("en", "yy"):
        (tmp_path / f"few.{code}").write_text("\n".join(SENTENCES) + "\n", "utf-8")
    splits = "--trainpref few --validpref few --testpref few"
    run(
        "preprocess",
        f"-s en -t yy {splits} --destdir bin --joined-dictionary --srcdict",
        model.path,
    )
    return tmp_path / "bin"


def prepare(text, start, **options):
    options |= {"finetune_from_model": start, "no_alignment_check": True}
    return TrainingData(
        prepare_run(load_config(data=text, **options), Placement(1, range(1), 1), 0)
    )


def first_tokens(data):
    tokens = data.tokenizer.list_tokens("source")
    return {tokens[ids[0]] for ids in data.open_corpus(1).source}


def test_interactive_asks_for_the_target(model, tmp_path):
    (tmp_path / "in").write_text("\n".join(SENTENCES) + "\n", "utf-8")
    flags = ("--cpu --input in --path", model.path)
    outputs = [run("interactive", *flags, "-t", target) for target in TARGETS]
    found = [list(column(output, "D").values()) for output in outputs]
    assert found == [model.translate(SENTENCES, target) for target in TARGETS]
    assert found[0] != found[1]
    assert column(outputs[0], "S") == column(outputs[1], "S")
    with pytest.raises(ConfigError, match="into xx and yy"):
        run("interactive", *flags)


def test_generate_asks_for_the_target_and_ignores_stored_tags(model, data_bin):
    output = run("generate", data_bin, "--cpu -t yy --path", model.path)
    assert [column(output, "D")[0]] == model.translate(SENTENCES[:1], "yy")
    assert column(output, "S")[0] == SENTENCES[0]
    assert "<2xx>" not in column(output, "S")[1]
    for command in ("generate", "validate"):
        with pytest.raises(ConfigError, match="into xx and yy"):
            run(command, data_bin, "--cpu --path", model.path)


def test_validate_asks_for_the_target(model, data_bin, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "mtdist.training.validation.validator.Validator.validate",
        lambda _, __, corpus: seen.append(corpus),
    )
    monkeypatch.setattr("mtdist.training.commands.validate.log_summary", lambda *_: None)
    run("validate", data_bin, "--cpu -t yy --path", model.path)
    tokens = model.checkpoint.tokenizer.list_tokens("source")
    assert [tokens[ids[0]] for ids in seen[0].source] == ["<2yy>", "<2yy>"]


def test_a_data_bin_cannot_train_a_model_that_needs_tags(model, data_bin, in_process):
    result = in_process.train(
        data_bin, "--finetune-from-model", model.path, *QUICK, "--max-update", 1
    )
    assert "a tag that a data-bin lacks" in result.finish(3).stderr


def test_an_average_keeps_the_directions_and_the_input_unit(model, tmp_path):
    tokenizer = model.checkpoint.tokenizer.with_paragraphs(True)
    write_checkpoint(replace(model.checkpoint, tokenizer=tokenizer), tmp_path / "a.safetensors")
    run("average", "--inputs a.safetensors", model.path, "--output mean.safetensors")
    averaged = read_checkpoint(tmp_path / "mean.safetensors").tokenizer
    assert (averaged.languages, averaged.reads_paragraphs) == ("en-xx,en-yy", True)


def test_an_ensemble_needs_the_same_directions(model, tmp_path):
    tokenizer = model.checkpoint.tokenizer
    untagged = tokenizer.with_languages(tokenizer.language_pairs[:1])
    write_checkpoint(replace(model.checkpoint, tokenizer=untagged), tmp_path / "a")
    assert read_model_tokenizer(tmp_path / "a", DataConfig()).languages == "en-xx"
    with pytest.raises(DataError, match="translates en-xx,en-yy, but"):
        read_model_tokenizer(tmp_path / f"a:{model.path}", DataConfig())


def test_fine_tuning_on_one_direction_keeps_the_others_and_their_tags(model):
    data = prepare(model.text, model.path, s="en", t="yy")
    assert data.tokenizer.languages == "en-xx,en-yy"
    assert first_tokens(data) == {"<2yy>"}


def test_a_new_target_is_learned_in_the_models_own_folder_and_then_resumed(
    model, in_process, tmp_path
):
    shutil.copytree(model.path.parent, tmp_path / "checkpoints", symlinks=True)
    command = (model.text, "-s", "en", "-t", "zz", *ONE_UPDATE)
    refused = in_process.train(*command).finish(3)
    assert "translates en-xx,en-yy, but the text is en-zz" in refused.stderr
    command += ("--finetune-from-model", "checkpoints/checkpoint_last.pt")
    in_process.train(*command).finish()
    assert last_checkpoint(tmp_path / "checkpoints").training.options["lr"][0] < 0.02
    assert "so the run resumes" in in_process.train(*command, "--max-update", 2).finish().output
    tuned = last_checkpoint(tmp_path / "checkpoints")
    assert tuned.training.train_state["num_updates"] == 2
    assert tuned.tokenizer.languages == "en-xx,en-yy,en-zz"
    assert "<2zz>" in tuned.tokenizer.list_tokens("source")


def test_swapped_languages_are_taken_for_a_mistake(model):
    with pytest.raises(DataError, match=r"the text is xx-en\. Check --source-lang"):
        prepare(model.text, model.path, s="xx", t="en")


def test_a_model_from_a_data_bin_is_fine_tuned_on_text_that_it_can_spell(
    model, unbroken, in_process, tmp_path
):
    start = unbroken / "checkpoint_last.pt"
    flags = ("-s", "en", "-t", "xx", *ONE_UPDATE, "--finetune-from-model", start)
    in_process.train(model.text, *flags).finish()
    tuned = last_checkpoint(tmp_path / "checkpoints")
    assert tuned.tokenizer.to_files() == load_checkpoint(start).tokenizer.to_files()
    with pytest.raises(DataError, match=r"% of the \[ru\] tokens in .* are unknown to"):
        prepare(model.text, start, s="en", t="ru", save_dir="other")


def test_a_fairseq_model_is_fine_tuned_with_its_sentencepiece_model(golden, in_process, tmp_path):
    for file in (golden / "a" / "checkpoint_last.pt", *golden.glob("a/data-bin/dict.*")):
        shutil.copy(file, tmp_path / file.name.replace("checkpoint_last", "model"))
    command = (golden / "text" / "test", "-s", "en", "-t", "de", *ONE_UPDATE)
    command += ("--finetune-from-model", "model.pt")
    assert "Give it as --spm-model" in in_process.train(*command).finish(3).stderr
    in_process.train(*command, "--spm-model", golden / "spm.model").finish()
    stored = last_checkpoint(tmp_path / "checkpoints").tokenizer.source.subwords
    assert stored.to_bytes() == (golden / "spm.model").read_bytes()


def test_a_model_without_the_right_subwords_is_refused(model, toy_bin, tmp_path):
    write_checkpoint(random_checkpoint(), tmp_path / "words")
    with pytest.raises(DataError, match="reads words that another tool has split"):
        prepare(model.text, "words", s="en", t="xx")
    other = {"s": "en", "t": "xx", "spm_model": toy_bin / "spm.en.model"}
    with pytest.raises(DataError, match="--spm-model did not segment"):
        prepare(model.text, "words", **other)
    with pytest.raises(ConfigError, match="another sentencepiece model of its own"):
        prepare(model.text, model.path, **other)


def test_a_data_bin_of_paragraphs_marks_its_model(
    toy_text, toy_bin, unbroken, in_process, tmp_path
):
    for code in ("en", "xx"):
        lines = (toy_text / f"test.{code}").read_text().splitlines()
        (tmp_path / f"long.{code}").write_text("".join(f"{line} {line}\n" for line in lines))
    in_process.data, start = tmp_path / "bin", unbroken / "checkpoint_last.pt"
    flags = ("--trainpref", tmp_path / "long", "--srcdict", start, "--destdir", in_process.data)
    run("preprocess", "-s en -t xx --joined-dictionary", *flags)
    in_process.alone("--max-update", 1, "--disable-validation").finish()
    assert last_checkpoint(tmp_path / "run").tokenizer.reads_paragraphs
    assert not last_checkpoint(unbroken).tokenizer.reads_paragraphs


@pytest.mark.parametrize("to", ["ctranslate2", pytest.param("huggingface", marks=pytest.mark.slow)])
def test_an_export_translates_into_each_language_as_mtdist_does(model, tmp_path, to):
    translate = run_python(run_export(model.path, to, tmp_path / "out"))["translate"]
    for target in TARGETS:
        assert translate(SENTENCES, target) == model.translate(SENTENCES, target)


def test_export_is_a_silent_function_and_mtdist_reads_its_fairseq_model(model, tmp_path, capsys):
    assert mtdist.export(model.path, to="fairseq", output=tmp_path / "out") == tmp_path / "out"
    assert capsys.readouterr() == ("", "")
    assert "from en to xx, from en to yy" in (tmp_path / "out" / "README.md").read_text()
    ours, exported = (
        model.checkpoint.tokenizer,
        load_checkpoint(tmp_path / "out/model.pt").tokenizer,
    )
    assert (exported.languages, exported.to_files()) == (ours.languages, ours.to_files())
    with pytest.raises(ConfigError, match="Moses's rules for one direction"):
        mtdist.export(model.path, to="fairseq", output="moses", tokenizer="moses")
