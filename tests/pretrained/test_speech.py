"""These tests compare a tiny Whisper with transformers', and fine-tune and export it."""

import json
import shutil
import threading

import numpy as np
import pytest
import soundfile
import torch
import transformers

from mtdist import ConfigError, DataError, Translator, evaluate
from mtdist.audio import clips
from mtdist.audio.clips import Clip
from mtdist.config.sections.prompt import PromptConfig
from mtdist.decoding.commands.evaluate import format_tables
from mtdist.interop.loading import load_checkpoint
from mtdist.text.tokenizer import LanguagePair
from mtdist.training.step import TrainingStep
from tests.pretrained.test_families import CPU, pad
from tests.support.exports import run_export, run_python
from tests.support.pretrained import edit_json
from tests.support.runs import assert_same_state, records
from tests.support.speech import WORDS, make_tone, write_clips

AUDIO_DE = LanguagePair("audio", "de")
QUICK = ("--precision", "fp32", "--max-update", 2, "--valid-size", 2, "--max-target-positions", 12)
UNSCORED = ("--disable-validation", "--valid-size", 0)


@pytest.fixture
def table(tmp_path):
    return write_clips(tmp_path / "data")


@pytest.fixture
def paths(table):
    return [table.parent / f"clips/{number}.wav" for number in range(3)]


@pytest.fixture
def finetune(in_process, table, tiny_model):
    def run(*flags, save_dir="run", exit_code=0):
        base = ("--finetune-from-model", tiny_model("whisper"), "--save-dir", save_dir)
        command = in_process.train(table, "-s", "audio", "-t", "de", *base, *QUICK, *flags)
        return command.finish(exit_code).output

    return run


@pytest.mark.parametrize("longest", ["eins", " ".join(WORDS * 2)])  # which attend in two ways
def test_ids_loss_and_gradients_equal_those_of_transformers(longest, tiny_model, paths):
    checkpoint, folder = load_checkpoint(tiny_model("whisper")), tiny_model("whisper")
    tokenizer, ours, texts = checkpoint.tokenizer, checkpoint.build_model(), ["a b", longest, "ä"]
    targets = [tokenizer.get_target_prefix(AUDIO_DE) + t for t in tokenizer.encode_targets(texts)]
    loss = ours.train()(ours.make_batch([*map(Clip, paths)], targets, CPU)).smoothed
    loss.backward()

    processor = transformers.WhisperProcessor.from_pretrained(
        folder, language="de", task="transcribe"
    )
    processor.tokenizer.set_prefix_tokens()
    waves = [soundfile.read(path)[0] for path in paths]
    features = processor(waves, sampling_rate=16_000, return_tensors="pt").input_features
    assert processor.tokenizer.decode(targets[0]) == (
        "<|de|><|transcribe|><|notimestamps|> a b<|endoftext|>"
    )
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    expected = theirs(features, labels=pad(targets, -100)).loss * sum(map(len, targets))
    expected.backward()
    torch.testing.assert_close(loss, expected)
    found = {name: p.grad for name, p in ours.named_weights().items() if p.requires_grad}
    gradients = {name: p.grad for name, p in theirs.named_parameters()}
    del gradients["model.encoder.embed_positions.weight"]  # which are sinusoids
    torch.testing.assert_close(found, gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("target", "spoken", "expected"),
    [
        ("de", None, "<|de|><|transcribe|>"),
        ("deu_Latn", "en", "<|de|><|transcribe|>"),
        ("zh_TW", None, "<|zh|><|transcribe|>"),
        ("en", "fr", "<|fr|><|translate|>"),
        ("en", "en-US", "<|en|><|transcribe|>"),
        ("gsw", "de", "<|de|><|transcribe|>"),
        ("gsw", None, "no code for gsw(?s:.*)related language that it knows with --spoken-lang"),
    ],
)
def test_the_language_and_the_task_follow_from_the_codes(target, spoken, expected, tiny_model):
    tokenizer = load_checkpoint(tiny_model("whisper")).tokenizer
    tokenizer = tokenizer.with_prompt(PromptConfig(spoken_lang=spoken))
    if expected.startswith("<"):
        prefix = tokenizer.family.make_prefixes(tokenizer.choose_direction(None, target))
        assert "".join(prefix.target) == f"{expected}<|notimestamps|>"
    else:
        with pytest.raises(ConfigError, match=expected):
            tokenizer.choose_direction(None, target)


def test_a_model_for_english_alone_gets_no_language(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("whisper"), tmp_path / "model")
    edit_json(folder / "generation_config.json", is_multilingual=False)
    tokenizer = load_checkpoint(folder).tokenizer
    direction = tokenizer.choose_direction(None, None)
    assert tokenizer.family.make_prefixes(direction).target == ["<|notimestamps|>"]
    with pytest.raises(ConfigError, match="knows only English"):
        tokenizer.choose_direction(None, "de")


def test_a_run_is_scored_by_error_rates_and_every_export_translates_alike(
    finetune, table, paths, tmp_path
):
    output = finetune(
        "--lora-rank", 2, "--lr", 0.01, "--test-file", table, "--max-target-positions", 20
    )
    assert "--best-checkpoint-metric cer" in output
    assert {"wer", "cer", "chrf"} < records(tmp_path / "run", "valid")[-1].keys()
    assert f"source (audio):      {table.parent}/clips/" in output
    path = tmp_path / "run/checkpoint_last.pt"
    expected = Translator(path, beam=1, max_len_b=8).translate(paths)
    assert all(expected)
    for to in ("huggingface", "peft", "ctranslate2"):
        code = run_export(path, to, tmp_path / to).replace("beam_size=5", "beam_size=1")
        names = run_python(
            code.replace("generate(features, **", "generate(features, num_beams=1, **")
        )
        found = [line.replace("\ufffd", "").strip() for line in names["translate"](paths)]
        assert [line[:3] for line in found] == [line[:3] for line in expected], to
    assert Translator(tmp_path / "huggingface", beam=1, max_len_b=8).translate(paths) == expected
    search = json.loads((tmp_path / "huggingface/generation_config.json").read_text())
    assert (search["language"], search["task"]) == ("de", "transcribe")
    assert "forced_decoder_ids" not in search
    colon = names["processor"].tokenizer.convert_tokens_to_ids(":")
    assert colon not in search["suppress_tokens"], "a corpus may need it"
    assert max(search["suppress_tokens"]) == search["no_timestamps_token_id"], "long files do"


def test_the_spoken_language_is_kept_in_the_export(finetune, table, tmp_path):
    table.write_text(table.read_text().replace("\tde\n", "\ten\n"))
    output = finetune("-t", "en", "--spoken-lang", "fr", "--max-update", 1)
    assert "--best-checkpoint-metric chrf" in output
    run_export(tmp_path / "run/checkpoint_last.pt", "huggingface", folder := tmp_path / "exported")
    search = transformers.GenerationConfig.from_pretrained(folder)
    assert (search.language, search.task) == ("fr", "translate")
    assert load_checkpoint(folder).tokenizer.description.spoken_lang == "fr"


def test_bad_clips_are_counted_and_named_before_training(finetune, table):
    folder = table.parent / "clips"
    for name in ("0.wav", "1.wav"):
        (folder / name).unlink()
    (folder / "2.wav").write_text("not sound")
    soundfile.write(folder / "3.wav", make_tone(440, seconds=31, rate=8000), 8000)
    shutil.copy(folder / "4.wav", folder / "8.wav")  # which has the same word
    before, _, after = finetune(*UNSCORED, "--max-update", 1).partition("training on cpu")
    assert "2 of the 16 clips of" in before
    assert "are missing, and are left out: '0.wav', '1.wav'." in before
    assert "are damaged, and are left out: '2.wav'." in before
    assert "are longer than 30 seconds, and are left out: '3.wav'." in before
    assert "11 audio-de pairs" in after, "a copy is a duplicate, whatever its name"
    shutil.rmtree(folder)
    assert "No clip of" in finetune(save_dir="other", exit_code=3)


def test_clips_are_decoded_ahead_and_a_resumed_run_reads_no_earlier_one(
    finetune, monkeypatch, tmp_path
):
    reads, decode, step = [], clips.decode, TrainingStep.__call__

    def record(path, *arguments):
        reads.append((path.name, threading.current_thread() is threading.main_thread()))
        return decode(path, *arguments)

    def take_step(self, corpus, micro_batches, upcoming):
        wanted.append({corpus.source[i].path.name for pairs in micro_batches for i in pairs})
        result = step(self, corpus, micro_batches, upcoming)
        assert all(corpus.source[i].decoding for pairs in upcoming for i in pairs)
        return result

    monkeypatch.setattr(clips, "decode", record)
    monkeypatch.setattr(TrainingStep, "__call__", take_step)
    flags, wanted = (*UNSCORED, "--lr-scheduler", "fixed", "--warmup-updates", 0), []
    finetune(*flags, "--max-update", 4, save_dir="whole")
    assert sorted(n for n, has_waited in reads if not has_waited) == sorted(set().union(*wanted))
    finetune(*flags, "--max-update", 3)
    reads.clear()
    monkeypatch.delattr("mtdist.data.prepared.clip_store._check_clip")
    finetune(*flags, "--max-update", 4)
    assert {name for name, _ in reads} == wanted[3]
    assert_same_state(tmp_path / "run", tmp_path / "whole")


def test_a_clip_that_changes_during_a_run_stops_it(finetune, table, monkeypatch):
    step = TrainingStep.__call__

    def overwrite_and_step(*arguments):
        for path in (table.parent / "clips").iterdir():
            soundfile.write(path, make_tone(100), 16_000)
        return step(*arguments)

    monkeypatch.setattr(TrainingStep, "__call__", overwrite_and_step)
    assert ".wav' is no longer what it was" in finetune(*UNSCORED, exit_code=3)


def test_translate_reads_paths_and_takes_a_long_file_in_parts(
    processes, tiny_model, paths, tmp_path
):
    parts = [make_tone(pitch, seconds=24) for pitch in (300, 2000)]
    soundfile.write(
        tmp_path / "long.flac", np.concatenate([parts[0], np.zeros(3200), parts[1]]), 16_000
    )
    translator = Translator(tiny_model("whisper"), t="de", beam=2, max_len_b=2)
    short = translator.translate(paths[:1])[0]
    (tmp_path / "cut.wav").write_bytes(paths[0].read_bytes()[:-999])
    lines = f"{paths[0]}\n\nlong.flac\ncut.wav\n{paths[0]}".encode()
    flags = ("-t", "de", "--beam", 2, "--max-len-b", 2)
    result = processes.mtdist("translate", tiny_model("whisper"), *flags, stdin=lines).finish(3)
    assert "Line 4: The clip 'cut.wav' is damaged (it is cut off)." in result.stderr
    first, empty, long = result.stdout.split("\n")[:-1]
    assert (first, empty) == (short, "")
    assert len(long) > 2 * len(short)
    with pytest.raises(DataError, match=r"The clip 'no\.wav' is missing"):
        translator.translate(["no.wav"])


def test_a_validation_set_of_text_is_refused(finetune, corpus, tmp_path):
    entry = json.dumps({"path": str(corpus), "source": "en", "target": "de"})
    (config := tmp_path / "sets.yaml").write_text(f"valid_file: [{entry}]")
    assert "Whisper reads speech" in finetune("--config", config, exit_code=2)


def test_evaluate_adds_error_rates(tiny_model, table):
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:5]))
    systems = {"given": ["Null!", "ein", *WORDS[2:]], "model": tiny_model("whisper")}
    (result,) = evaluate(systems, table, t="de", beam=1, max_len_b=2)
    assert (result.systems[0].wer, result.systems[0].cer) == (25, 100 / 16)
    assert format_tables([result]).splitlines()[1].split()[-2:] == ["WER", "CER"]


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("whisper", ("-s", "en"), "give -s audio. To say that it is spoken in en, add --spoken-l"),
        ("whisper", ("--max-tokens", 1000), "--max-tokens must be at least 1500"),
        ("whisper", ("--prompt", "{text}"), "--prompt is for a decoder-only model"),
        ("whisper", ("--noise-share", 0.1), "--noise-share changes the text of sources"),
        ("t5", (), "-s audio needs a speech model"),
        (None, (), "-s audio needs a speech model"),
    ],
)
def test_a_run_is_refused_before_it_starts(family, flags, message, in_process, table, tiny_model):
    base = ("--finetune-from-model", tiny_model(family)) if family else ()
    command = in_process.train(table, "-s", "audio", "-t", "de", *base, *flags)
    assert message in command.finish(2).output
