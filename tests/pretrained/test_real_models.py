"""These tests download public models, and compare mtdist with transformers on real weights."""

import json
import re
from itertools import islice
from pathlib import Path

import pytest
import soundfile
import soxr
import torch
import transformers

from mtdist import Translator
from mtdist.interop.loading import load_checkpoint
from tests.pretrained import test_decoder_only as decoder_only
from tests.pretrained.test_families import CPU, encode, make_inputs, pad
from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(autouse=True)
def _allow_downloads(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


@pytest.fixture
def chat(test_data):
    with (test_data / "chat/dev.jsonl").open() as file:
        rows = [json.loads(line)["translation"] for line in islice(file, 300)]
    return [(row["en"], row["de"]) for row in rows]


@pytest.mark.parametrize(
    "name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"]
)
def test_ids_loss_and_gradients_equal_those_of_transformers(name, chat):
    checkpoint = load_checkpoint(Path(name))
    sources, targets = encode(checkpoint.tokenizer, chat)
    prompt = "translate English to German: " * ("t5" in name)
    expected = transformers.AutoTokenizer.from_pretrained(name)(
        [prompt + source for source, _ in chat], text_target=[target for _, target in chat]
    )
    assert (sources, targets) == (expected["input_ids"], expected["labels"])
    assert checkpoint.pretrained.license == ("apache-2.0" if "t5" in name else "mit")

    ours, sources, targets = checkpoint.build_model(), sources[:4], targets[:4]
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    loss = ours(ours.make_batch(sources, targets, CPU)).smoothed / sum(map(len, targets))
    expected = theirs(**make_inputs(sources, checkpoint.tokenizer), labels=pad(targets, -100)).loss
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    (loss + expected).backward()
    found, gradients = ours.named_weights(), {n: p.grad for n, p in theirs.named_parameters()}
    error = sum((found[name].grad - grad).square().sum() for name, grad in gradients.items())
    assert error < 1e-6 * sum(grad.square().sum() for grad in gradients.values())


def test_t5_translates_as_it_does_in_transformers(chat):
    sources, name = [source for source, _ in chat[:20]], "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompted = [f"translate English to German: {source}" for source in sources]
    outputs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).generate(
        **tokenizer(prompted, return_tensors="pt", padding=True),
        num_beams=4,
        early_stopping=True,
        max_length=200,
    )
    found = Translator(name, t="de", beam=4, no_sentence_split=True).translate(sources)
    assert found == tokenizer.batch_decode(outputs, skip_special_tokens=True)


def test_smollm_gets_the_ids_of_its_chat_template_and_answers_as_in_transformers(chat):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    sources, targets = decoder_only.encode(load_checkpoint(Path(name)).tokenizer, chat)
    assert [source[:-1] + target for source, target in zip(sources, targets, strict=True)] == [
        decoder_only.encode_whole_text(theirs, decoder_only.REQUEST.format(s), t) for s, t in chat
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    outputs = (model.generate(torch.tensor([s[:-1]]), max_new_tokens=8) for s in sources[:3])
    answers = [
        theirs.decode(o[0, len(s) - 1 :], True) for o, s in zip(outputs, sources, strict=False)
    ]
    translator = Translator(name, s="en", t="de", beam=1, max_len_b=8, no_sentence_split=True)
    expected = [answer.partition("\n")[0].strip() for answer in answers]
    assert translator.translate([source for source, _ in chat[:3]]) == expected


def test_whisper_hears_what_it_does_in_transformers(test_data):
    name, paths = "openai/whisper-tiny", sorted((test_data / "digits/clips").glob("*_theo_0.wav"))
    waves = [soxr.resample(*soundfile.read(path, dtype="float32"), 16_000) for path in paths[:4]]
    processor = transformers.WhisperProcessor.from_pretrained(name)
    features = processor(waves, sampling_rate=16_000, return_tensors="pt").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    expected = processor.batch_decode(model.generate(features, language="en"), True)
    assert Translator(name, t="en", beam=1).translate(paths[:4]) == [*map(str.strip, expected)]


@pytest.mark.no_fork  # a fork would have the hub turned off already
def test_the_manuals_commands_run_at_a_small_size(processes, test_data, tmp_path):
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/finetuning.md").read_text(), re.S)
    lines = (test_data / "chat/train.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "chat.jsonl").write_text("".join(lines[:100]))
    (tmp_path / "test.jsonl").write_text("".join(lines[100:105]))
    training, *others = (line.split()[1:] for line in script.splitlines())
    online = {"HF_HUB_OFFLINE": "0"}
    small = ("--max-update", 2, "--max-tokens", 128, "--micro-batches-per-update", 1)
    assert (
        "before and after" in processes.mtdist(*training, *small, env=online).finish(0, 600).stdout
    )
    for arguments in others:
        assert "HTTP" not in processes.mtdist(*arguments, env=online).finish(0, 600).output
    assert "base_model: google-t5/t5-small" in (tmp_path / "my-model/README.md").read_text()
