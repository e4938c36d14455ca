"""These tests check the messages for languages, folders and flags that cannot work."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from mtdist import ConfigError, DataError, Translator
from mtdist.checkpoint.file_types import is_hub_name
from mtdist.interop.loading import load_checkpoint
from mtdist.text.pretrained.language_codes import find_code
from mtdist.text.tokenizer import LanguagePair
from tests.support.pretrained import NLLB_CODES, edit_json


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        *(("de", "deu_Latn"), ("deu", "deu_Latn"), ("de_AT", "deu_Latn"), ("ar", "arb_Arab")),
        *(("zh_TW", "zho_Hant"), ("zh_CN", "zho_Hans"), ("ne", "npi_Deva"), ("sw", "swh_Latn")),
        *(("ace_Arab", "ace_Arab"), ("nb", "nob_Latn"), ("tl", "tgl_Latn"), ("id", "ind_Latn")),
    ],
)
def test_a_code_with_one_match_is_mapped(code, expected):
    assert find_code(code, NLLB_CODES) == expected


def test_the_same_code_in_another_spelling_beats_its_relatives():
    known = ["ara", "arb", "ara_Latn", "jpn", "jpn_Hira", "pt", "pt_BR", "pbt"]
    found = [find_code(code, known) for code in ("ar", "ja", "pt-BR", "ps")]
    assert found == ["ara", "jpn", "pt_BR", "pbt"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("zh", "several codes for zh: zho_Hans, zho_Hant"),
        ("no", "several codes for no: nno_Latn, nob_Latn"),
        ("due_Latn", r"nearest codes are .*deu_Latn \(German\)"),
        ("sr_Latn", r"nearest codes are srp_Cyrl"),
        ("br", r"no code for br \(Breton\)(?s:.*)--add-languages br"),
    ],
)
def test_any_other_code_is_refused_with_the_nearest(code, message):
    with pytest.raises(ConfigError, match=message):
        find_code(code, NLLB_CODES)


@pytest.mark.parametrize(
    ("family", "languages", "expected"),
    [
        ("marian", (None, None), ("en", "de")),
        ("marian", ("eng", "deu"), ("eng", "deu")),
        ("marian", ("en", "fr"), "translates en-de, not en-fr"),
        ("marian", ("de", "en"), "translates en-de, not de-en"),
        ("marian-multi", (None, "nl"), ("en", "nl")),
        ("marian-multi", (None, None), "into many languages. Choose one with --target-lang"),
        ("marian-multi", ("fr", "nl"), "not fr-nl"),
        ("nllb", (None, "de"), "from many languages. Choose one with --source-lang"),
        ("t5", (None, "fr"), ("en", "fr")),
        ("t5", ("en", "es"), "translates en-de,en-fr, not en-es"),
        ("flan", ("en", "es"), ("en", "es")),
        ("madlad", ("en", "zh"), ("en", "zh")),
        ("mbart", ("en", "da"), "no code for da"),
    ],
)
def test_a_direction_is_never_guessed(family, languages, expected, tiny_model):
    tokenizer = load_checkpoint(tiny_model(family)).tokenizer
    if isinstance(expected, tuple):
        assert tokenizer.choose_direction(*languages) == LanguagePair(*expected)
    else:
        with pytest.raises(ConfigError, match=expected):
            tokenizer.choose_direction(*languages)


class Trap:
    """Unpickling this object would create a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def pickle_weights(folder, **extra):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(weights | extra, folder / "pytorch_model.bin", pickle_module=pickle)
    (folder / "model.safetensors").unlink()


def drop_a_weight(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["encoder.final_layer_norm.weight"]
    safetensors.torch.save_file({n: w.clone() for n, w in weights.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


DAMAGES = {
    "is a GPT2LMHeadModel. mtdist reads OPUS-MT": lambda folder: edit_json(
        folder / "config.json", model_type="gpt2", architectures=["GPT2LMHeadModel"]
    ),
    "runs no remote code": lambda folder: edit_json(
        folder / "config.json", auto_map={"AutoModelForSeq2SeqLM": "own.Model"}
    ),
    "damaged or cut off": lambda folder: os.truncate(folder / "model.safetensors", 20_000),
    "more than plain tensors": lambda folder: pickle_weights(folder, trap=Trap(folder / "ran")),
    "lacks 1 weights, such as encoder.final_layer_norm.weight": drop_a_weight,
    "lacks its tokenizer's files": lambda folder: [
        (folder / name).unlink() for name in ("tokenizer.json", "spiece.model")
    ],
    "Cannot load .*config.json": lambda folder: (folder / "config.json").write_text("{"),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_faulty_folder_is_refused_with_the_cause(message, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("t5"), tmp_path / "model")
    DAMAGES[message](folder)
    with pytest.raises(DataError, match=message):
        Translator(folder)
    assert not (folder / "ran").exists()


def test_pickled_tensors_load_as_safetensors_do(tiny_model, tmp_path):
    pickle_weights(folder := shutil.copytree(tiny_model("marian"), tmp_path / "model"))
    found, expected = (load_checkpoint(each).weights for each in (folder, tiny_model("marian")))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_only_what_reads_as_a_name_on_the_hub_is_looked_up_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    assert is_hub_name(Path("facebook/nllb-200-distilled-1.3B"))
    for mistyped in ("models/nlb", "runs/checkpoint_best.pt", "t5-small", "a/b/c", "/a/b"):
        assert not is_hub_name(Path(mistyped))
    with pytest.raises(DataError, match="Cannot load owner/name: the hub cannot be reached"):
        Translator("owner/name")  # the tests have turned the hub off


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("marian", ("-t", "fr"), "not en-fr.\nTo teach it that language, train with --add-lang"),
        ("nllb", ("--add-languages", "br"), "names br, but no training corpus holds it"),
        ("t5", ("--encoder-layers", 2), "--encoder-layers does not apply to"),
        ("bart", ("--max-source-positions", 65), "--max-source-positions is at most 64"),
        ("t5", ("--best-checkpoint-metric", "wer", "--eval-bleu"), "wer and cer are for speech"),
        (None, ("--prompt", "{text}"), "--prompt is for a pretrained model"),
        (None, ("--lora-rank", 4), "--lora-rank is for a pretrained model"),
    ],
)
def test_a_run_is_refused_before_it_starts(family, flags, message, in_process, corpus, tiny_model):
    base = ("--finetune-from-model", tiny_model(family)) if family else ()
    assert (
        message in in_process.train(corpus, "-s", "en", "-t", "de", *base, *flags).finish(2).output
    )
    assert not (in_process.folder / "checkpoints").exists()


def test_a_data_bin_is_refused(in_process, tiny_model):
    output = in_process.alone("--finetune-from-model", tiny_model("t5")).finish(3).output
    assert "train it on the text itself" in output


def test_a_model_that_does_not_fit_is_refused_with_flags_that_would(
    in_process, corpus, tiny_model, monkeypatch
):
    size = sum(weight.numel() for weight in load_checkpoint(tiny_model("nllb")).weights.values())
    monkeypatch.setattr("mtdist.training.memory_need.measure_room", lambda device: 15 * size)
    monkeypatch.setattr("mtdist.training.memory_need._ACTIVATION_BYTES", 0)
    run = (corpus, "-s", "en", "-t", "de", "--finetune-from-model", tiny_model("nllb"))
    run += ("--precision", "fp32", "--max-update", 1, "--disable-validation")
    output = in_process.train(*run).finish(2).output
    assert "and there is room for" in output
    assert "Each of these would fit: --freeze embeddings" in output
    in_process.train(*run, "--freeze", "embeddings").finish()
