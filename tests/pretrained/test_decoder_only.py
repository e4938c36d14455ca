"""These tests compare decoder-only models with transformers', and fine-tune and export them."""

import json
import shutil

import pytest
import torch
import transformers

from mtdist import ConfigError, DataError, Translator, evaluate
from mtdist.checkpoint.file import read_checkpoint
from mtdist.config.sections.decoding import SearchConfig
from mtdist.config.sections.prompt import PromptConfig
from mtdist.decoding.beam_search import beam_search
from mtdist.decoding.searcher import Searcher
from mtdist.interop.loading import load_checkpoint
from mtdist.text.tokenizer import LanguagePair
from mtdist.training import precision
from tests.pretrained.test_families import CPU, EN_DE, pad
from tests.support.decoder_only import KINDS
from tests.support.exports import run_export, run_python
from tests.support.like_a_gpu import META, LikeAGpu
from tests.support.pretrained import edit_json
from tests.support.runs import assert_same_state, records

QUICK = ("--precision", "fp32", "--valid-size", 4, "--max-target-positions", 30, "--max-update", 3)
QUICK += ("--max-tokens", 400, "--eval-bleu=false", "--validate-interval", 100)
GREEDY = {"beam": 1, "max_len_b": 29, "no_sentence_split": True}
SENTENCES = ["The small dogs do not see a bird.", "A cat sees </s> the dog."]
REQUEST = "Translate this English text into German. Write only the translation.\n{}"
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def finetune(in_process, corpus, tiny_model):
    def run(kind, *flags, languages=("-s", "en", "-t", "de"), save_dir="run", exit_code=0):
        base = tiny_model(kind) if kind in KINDS else kind
        arguments = ("--finetune-from-model", base, "--save-dir", save_dir, *QUICK, *flags)
        return in_process.train(corpus, *languages, *arguments).finish(exit_code).output

    return run


def encode(tokenizer, pairs, languages=EN_DE):
    sources, targets = zip(*pairs, strict=True)
    frame = tokenizer.get_source_frame(languages)
    return [*map(frame.wrap, tokenizer.encode(sources))], tokenizer.encode_targets(targets)


def encode_whole_text(theirs, request, answer):
    """Return the ids of a whole exchange, as another program would split it."""
    if not theirs.chat_template:
        return theirs(f"{request} {answer}</s>").input_ids
    chat = [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]
    text = theirs.apply_chat_template(chat, tokenize=False).removesuffix("\n")
    return theirs(text, add_special_tokens=False).input_ids


@each_kind
@pytest.mark.parametrize("prompt", [None, "{target_lang} for {text}\n\nNow:", "Say\n\n{text}"])
def test_the_ids_are_those_of_the_whole_text(kind, prompt, tiny_model, toy_pairs):
    tokenizer = load_checkpoint(tiny_model(kind)).tokenizer.with_prompt(PromptConfig(prompt=prompt))
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_model(kind))
    default = REQUEST if theirs.chat_template else "English: {}\nGerman:"
    request = prompt.format(target_lang="German", text="{}") if prompt else default
    pairs = [*toy_pairs[:10], ("The  dög sees ½ a 猫.", "La   kato ✓ ne."), ("A", "a")]
    for (source, target), *ids in zip(pairs, *encode(tokenizer, pairs), strict=True):
        assert ids[0][:-1] + ids[1] == encode_whole_text(theirs, request.format(source), target)
        assert tokenizer.decode(ids[1]) == target


@each_kind
def test_text_that_spells_a_special_token_stays_text(kind, tiny_model):
    tokenizer = load_checkpoint(tiny_model(kind)).tokenizer
    special = tokenizer.description.special
    assert ("<think>" in special) == (kind == "qwen3")
    tokenizer.get_source_frame(EN_DE)  # which reads them as tokens for a moment
    (ids,) = tokenizer.encode([text := " ".join(special) + "".join(special)])
    assert not {tokenizer.list_tokens("source")[index] for index in ids[:-1]} & set(special)
    assert tokenizer.decode(ids) == text


@each_kind
def test_only_the_translation_has_a_loss_and_it_is_that_of_transformers(
    kind, tiny_model, toy_pairs
):
    checkpoint = load_checkpoint(tiny_model(kind))
    sources, targets = encode(checkpoint.tokenizer, [*toy_pairs[:4], toy_pairs[0]])
    french = encode(checkpoint.tokenizer, toy_pairs[4:6], LanguagePair("en", "fr"))
    sources, targets = sources + french[0], targets + french[1]
    ours = checkpoint.build_model().train()
    loss = ours(batch := ours.make_batch(sources, targets, CPU)).smoothed
    loss.backward()

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(kind))
    texts = [source[:-1] + target for source, target in zip(sources, targets, strict=True)]
    labels = [[-100] * (len(s) - 1) + t for s, t in zip(sources, targets, strict=True)]
    expected = theirs(pad(texts, 0), labels=pad(labels, -100)).loss * sum(map(len, targets))
    expected.backward()
    torch.testing.assert_close(loss, expected)
    found = {name: p.grad for name, p in ours.named_weights().items()}
    gradients = {name: p.grad for name, p in theirs.named_parameters()}
    torch.testing.assert_close(found, gradients, rtol=1e-3, atol=1e-3)
    assert len(batch.tokens) < sum(map(len, texts)) - 2 * len(texts), "the start is shared"


@each_kind
@pytest.mark.parametrize("beam", [1, 3])
def test_the_search_finds_and_scores_what_transformers_does(kind, beam, tiny_model, toy_pairs):
    checkpoint = load_checkpoint(tiny_model(kind))
    model, tokenizer = checkpoint.build_model(), checkpoint.tokenizer
    sources, _ = encode(tokenizer, toy_pairs[:4])
    search = SearchConfig(beam=beam, min_len=6, max_len_b=6)
    found = [best for best, *_ in beam_search(model, sources, search)]
    with torch.no_grad():
        scores = model.score_targets(sources, [best.tokens[:-1] for best in found])
    searched = torch.tensor([best.log_probabilities[:-1] for best in found])
    torch.testing.assert_close(searched, scores.view(4, -1), rtol=0, atol=1e-4)

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(kind))
    options = {"do_sample": False, "suppress_tokens": tokenizer.family.list_stop_ids()}
    for source, best in zip(sources, found, strict=True) if beam == 1 else ():
        expected = theirs.generate(torch.tensor([source[:-1]]), max_new_tokens=6, **options)
        assert best.tokens[:-1] == expected[0, -6:].tolist()


def test_sentences_that_finish_early_leave_the_others_as_they_were(tiny_model, toy_pairs):
    checkpoint = load_checkpoint(tiny_model("llama"))
    model, (sources, _) = checkpoint.build_model(), encode(checkpoint.tokenizer, toy_pairs[:12])
    search = SearchConfig(beam=2, max_len_b=60)
    together = [best.tokens for best, *_ in beam_search(model, sources, search)]
    assert together == [beam_search(model, [source], search)[0][0].tokens for source in sources]
    assert len(set(map(len, together))) > 2


@pytest.mark.parametrize("kind", ["llama", "plain"])
@pytest.mark.parametrize("ending", ["\n", "</s>", "<|start|>"])
def test_a_translation_ends_wherever_the_model_would_end_its_line(kind, ending, tiny_model):
    checkpoint = load_checkpoint(tiny_model(kind))
    model, tokenizer = checkpoint.build_model(), checkpoint.tokenizer
    word, stop = tokenizer.encode_targets(["la"])[0][0], tokenizer.vocabulary.split_markup(ending)
    scores = torch.full((1, tokenizer.target_size), -9.0)
    scores[0, [word, stop[-1]]] = torch.tensor([-2.0, -1.0])
    model._predict = lambda hidden: scores.clone()
    ((best,),) = beam_search(model, encode(tokenizer, [("a", "b")])[0], SearchConfig(beam=1))
    assert best.tokens == [word, tokenizer.special_ids.eos]
    assert tokenizer.decode(tokenizer.encode_targets(["La kato.\nEnglish: A"])[0]) == "La kato."


def test_a_token_with_a_line_break_in_it_is_the_last(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    content = json.loads((folder / "tokenizer.json").read_text())
    content["model"]["vocab"][".Ċ"] = final = len(content["model"]["vocab"])  # as Llama 3 has
    (folder / "tokenizer.json").write_text(json.dumps(content))
    checkpoint = load_checkpoint(folder)
    model, (sources, _) = checkpoint.build_model(), encode(checkpoint.tokenizer, [("a", "b")])
    ((best,),) = beam_search(model, sources, SearchConfig(beam=1), prefixes=[[final]])
    assert best.tokens == [final, model.special_ids.eos]
    assert checkpoint.tokenizer.decode(best.tokens) == "."


def test_rotary_frequencies_stay_exact_in_16_bits(tiny_model):
    model = load_checkpoint(tiny_model("gemma3")).build_model()
    rotary = model.network.model.rotary_emb
    expected = rotary.sliding_attention_inv_freq.clone()
    model.to(torch.bfloat16)
    torch.testing.assert_close(rotary.sliding_attention_inv_freq, expected, rtol=0, atol=0)
    assert model.max_source_positions + model.max_target_positions == 400, "the sliding window"


def test_the_search_waits_for_a_gpu_once_in_eight_steps(tiny_model, toy_pairs):
    checkpoint = load_checkpoint(tiny_model("llama"))
    model, (sources, _) = checkpoint.build_model(), encode(checkpoint.tokenizer, toy_pairs[:3])
    with LikeAGpu() as gpu:
        beam_search(model.to(META), sources, SearchConfig(beam=2, max_len_b=7))
    assert gpu.waits == 1


def test_a_source_that_is_cut_keeps_its_prompt(tiny_model, monkeypatch):
    read, search = [], Searcher._search
    monkeypatch.setattr(
        Searcher, "_search", lambda s, x, *a, **k: read.extend(x) or search(s, x, *a, **k)
    )
    tokenizer = load_checkpoint(tiny_model("llama")).tokenizer
    frame, options = tokenizer.get_source_frame(EN_DE), {"s": "en", "t": "de"}
    limit, line = frame.size + 4, SENTENCES[0]
    Translator(tiny_model("llama"), max_source_positions=limit, **options, **GREEDY).translate(
        [line]
    )
    (ids,) = tokenizer.encode([line])
    assert read[0].tolist() == frame.wrap(ids[:3] + ids[-1:])
    with pytest.raises(ConfigError, match=f"The prompt takes {frame.size} tokens"):
        Translator(tiny_model("llama"), max_source_positions=5, **options).translate([line])


@pytest.mark.parametrize(
    "kind",
    [k if k in ("llama", "plain") else pytest.param(k, marks=pytest.mark.slow) for k in KINDS],
)
def test_the_prompt_is_stored_and_every_export_translates_alike(kind, finetune, tmp_path):
    # A random Gemma repeats the prompt's last token, and writes text only after some training.
    training = ("--lr", 0.03, "--max-update", 15) * (kind == "gemma")
    output = finetune(kind, "--lora-rank", 2, "--prompt", r"In {target_lang}:\n {text}", *training)
    assert r"In German:\n {text}" in output
    path = tmp_path / "run/checkpoint_last.pt"
    tokenizer = read_checkpoint(path).tokenizer
    (source, _), _ = encode(tokenizer, [(SENTENCES[1], "")] * 2)
    expected = Translator(path, **GREEDY).translate_nbest(SENTENCES, 1)
    assert any(best.text.strip() for (best,) in expected), "every export would match no text"
    assert expected != Translator(path, prompt="{text}", **GREEDY).translate_nbest(SENTENCES, 1)

    for to in ("huggingface", "peft", "ctranslate2"):
        code = run_export(path, to, tmp_path / to).replace("beam_size=5", "beam_size=1")
        names = run_python(code.replace("generate(", "generate(num_beams=1, "))
        prompt = names["split"](SENTENCES[1], "en-de")
        assert names["tokenizer"].convert_tokens_to_ids(prompt) == source[:-1]
        for found, (best,) in zip(names["translate"](SENTENCES), expected, strict=True):
            # A random model writes stray bytes, and special tokens at which only mtdist stops.
            start = "".join(best.text.split())[:8]
            assert "".join(found.replace("\ufffd", "").split()).startswith(start), to
    reread = Translator(tmp_path / "huggingface", **GREEDY)
    assert reread.translate_nbest(SENTENCES, 1) == expected
    search = json.loads((tmp_path / "huggingface/generation_config.json").read_text())
    assert search["max_new_tokens"] == 30
    assert not {"do_sample", "temperature"} & search.keys()


def test_a_bf16_run_resumes_exactly_and_keeps_its_prompt(finetune, tmp_path):
    flags = ("--lora-rank", 2, "--precision", "bf16", "--lr-scheduler", "fixed")
    flags += ("--warmup-updates", 0, "--validate-interval-updates", 2)
    finetune("llama", *flags, "--prompt", "Say {text}", "--max-update", 4, save_dir="whole")
    finetune("llama", *flags, "--prompt", "Say {text}", "--max-update", 2)
    assert "another --prompt" in finetune("llama", *flags, "--prompt", "{text}", exit_code=2)
    finetune("llama", *flags, "--max-update", 4)
    assert_same_state(tmp_path / "run", tmp_path / "whole")


def test_one_model_learns_two_directions(finetune, toy_pairs, tmp_path):
    languages = ("--lang-pairs", "en-de,en-fr")
    refusal = finetune("plain", "--prompt", "{text} =", languages=languages, exit_code=2)
    assert "--prompt needs {target_lang}" in refusal
    assert "{text}\\nFrench: '" in finetune("plain", "--rdrop-alpha", 1, languages=languages)
    (test := tmp_path / "test.tsv").write_text("".join(f"{s}\t{t}\n" for s, t in toy_pairs[:3]))
    (result,) = evaluate(tmp_path / "run/checkpoint_best.pt", test, s="en", t="fr", max_len_b=3)
    assert (result.lines, result.systems[0].wer) == (3, None)


@pytest.mark.parametrize("kind", ["llama", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_all_layers_share_one_compilation_for_every_batch(kind, finetune, monkeypatch, tmp_path):
    graphs, compile_function = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f: compile_function(f, backend=count))
    flags = ("--lora-rank", 2, "--max-update", 6, "--log-interval", 1, "--checkpoint-activations")
    finetune(kind, *flags, save_dir="plain")
    assert "without --compile" not in finetune(kind, *flags, "--compile")
    found, expected = (records(tmp_path / run, "train_inner")[-1] for run in ("run", "plain"))
    assert found["loss"] == pytest.approx(expected["loss"], abs=2e-3)
    # One tries the compiler, and one is for the first layer, whose input needs no gradient.
    assert len(graphs) == 3


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("llama", ("--prompt", "Translate."), "should hold {text} exactly once"),
        ("llama", ("--freeze", "encoder"), "does not suit this model. It takes embeddings."),
        ("gemma3", ("--precision", "fp16"), "overflows fp16. Pass --precision fp32"),
        ("llama", ("--spoken-lang", "en"), "--spoken-lang is for a speech model"),
        ("llama", ("--max-target-positions", 257), "is at most 256"),
        ("t5", ("--prompt", "{text}"), "--prompt is for a decoder-only model"),
    ],
)
def test_a_flag_that_does_not_suit_is_refused(kind, flags, message, finetune, tiny_model):
    assert message in finetune(tiny_model(kind), *flags, exit_code=2)


@pytest.mark.parametrize(
    ("kind", "wanted", "expected"), [("gemma3", "auto", "fp32"), ("llama", "int8", "fp16")]
)
def test_the_precision_suits_the_model(kind, wanted, expected, finetune, tiny_model, monkeypatch):
    monkeypatch.setattr(precision, "has_fast_int8", lambda device: True)
    monkeypatch.setattr(precision, "list_fast_precisions", lambda device: ["fp16", "fp32"])
    output = finetune(kind, "--precision", wanted, "--max-update", 1)
    assert f") in {expected}\n" in output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2", "final_logit_softcapping": 30}, "caps its logits, as Gemma 2"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(changes, message, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gemma"), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(DataError, match=message):
        Translator(folder)
