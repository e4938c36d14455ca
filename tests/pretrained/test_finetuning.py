"""These tests fine-tune tiny models of each family, and translate with the results everywhere."""

import json
import re
import shutil
from functools import partial
from statistics import fmean

import pytest
import torch
import transformers

from mtdist import DataError, Translator, evaluate
from mtdist.checkpoint.file import read_checkpoint
from mtdist.interop.loading import load_checkpoint
from mtdist.text.tokenizer import LanguagePair
from tests.support.exports import run_export, run_python
from tests.support.pretrained import FAMILIES
from tests.support.runs import assert_same_state, records

QUICK = (
    *("--precision", "fp32", "--valid-size", 8, "--max-target-positions", 40),
    *("--max-tokens", 512, "--micro-batches-per-update", 1),
)
UNSCORED = ("--eval-bleu=false", "--validate-interval", 100)
LEARNING = ("--max-update", 4, "--lr", 0.01, "--dropout", 0, *UNSCORED)
GREEDY = {"beam": 1, "no_sentence_split": True}
SHORT = {"max_len_b": 9, "no_sentence_split": True}
SENTENCES = ["The small dogs do not see a bird.", "A cat sees the dog."]


@pytest.fixture
def finetune(in_process, corpus, tiny_model):
    def run(model, *flags, languages=("-s", "en", "-t", "de"), save_dir="run", exit_code=0):
        base = tiny_model(model) if model in FAMILIES else model
        arguments = ("--finetune-from-model", base, "--save-dir", save_dir, *QUICK, *flags)
        return in_process.train(corpus, *languages, *arguments).finish(exit_code)

    return run


def drop_debris(lines):
    """Remove the stray bytes and tags that a random model writes, and only mtdist leaves out."""
    return [re.sub(r"\ufffd|<2\w+>|__\w+?__", "", line).strip() for line in lines]


def assert_export_agrees(path, to, folder, target):
    """Check the translations of the example that the export prints, and the score of `target`."""
    code = run_export(path, to, folder).replace("beam_size=2", "beam_size=1")
    names = run_python(code.replace("generate(", "generate(num_beams=1, "))
    assert drop_debris(names["translate"](SENTENCES)) == Translator(path, **GREEDY).translate(
        SENTENCES
    ), to

    checkpoint = read_checkpoint(path)  # whose adapters are not merged
    tokenizer, (direction,) = checkpoint.tokenizer, checkpoint.tokenizer.language_pairs
    source = tokenizer.get_source_prefix(direction) + tokenizer.encode(SENTENCES)[0]
    labels = tokenizer.get_target_prefix(direction) + tokenizer.encode_targets([target])[0]
    with torch.no_grad():
        expected = checkpoint.build_model().score_targets([source], [labels]).mean().item()
        if to == "ctranslate2":
            sides = (
                [names["tokenizer"].convert_ids_to_tokens(ids)] for ids in (source, labels[:-1])
            )
            found = fmean(names["translator"].score_batch(*sides)[0].log_probs)
        else:
            found = -names["model"](torch.tensor([source]), labels=torch.tensor([labels])).loss
    # CTranslate2 leaves OPUS-MT's padding out of the softmax.
    lacks_row = to == "ctranslate2" and tokenizer.family.name == "OPUS-MT"
    assert found == pytest.approx(expected, abs=0.02 if lacks_row else 1e-4), to


# OPUS-MT's padding and M2M100's tags move when tokens are added, and flan-T5's output is untied.
@pytest.mark.parametrize(
    "family",
    [
        name if name in ("marian", "nllb", "flan") else pytest.param(name, marks=pytest.mark.slow)
        for name in FAMILIES
    ],
)
def test_new_tokens_train_under_lora_and_every_export_has_them(
    family, finetune, tiny_model, tmp_path
):
    flags = ("--add-languages", "qq", "--lora-rank", 4, *LEARNING)
    output = finetune(family, *flags, languages=("-s", "en", "-t", "qq")).output
    path, base = tmp_path / "run/checkpoint_best.pt", load_checkpoint(tiny_model(family))
    trained = read_checkpoint(path)
    old, new = base.tokenizer, trained.tokenizer

    assert ("are added: ŝ" in output) == (family != "bart")  # whose bytes spell anything
    assert new.encode(SENTENCES) == old.encode(SENTENCES)
    assert new.decode(*new.encode_targets(["Laŝ kaŝnaŝ ŝ."])) == "Laŝ kaŝnaŝ ŝ."
    corrections = [w for name, w in trained.weights.items() if name.startswith("new_rows.")]
    assert bool(corrections) == (family != "bart")
    assert all(rows.any() for rows in corrections)
    if family.startswith("marian"):
        assert new.list_tokens("target")[-1] == "<pad>"
    for name, weight in base.weights.items():
        if name in base.pretrained.token_matrices:  # each row has stayed with its token
            rows = [*map(new.list_tokens("target").index, old.list_tokens("target"))]
            assert torch.equal(trained.weights[name][rows], weight)
        elif name != "final_logits_bias":
            assert torch.equal(trained.weights[name], weight)

    for to in ("huggingface", "peft", "ctranslate2"):
        assert_export_agrees(path, to, tmp_path / to, "Laŝ kaŝnaŝ ŝ.")
    translators = (Translator(each, **SHORT) for each in (path, tmp_path / "huggingface"))
    ours, reread = (translator.translate_nbest(SENTENCES, 1) for translator in translators)
    assert reread == ours
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "huggingface")
    ids = exported("The dogŝ ŝee ŝ.", add_special_tokens=False).input_ids
    assert [*ids, new.special_ids.eos] == new.encode(["The dogŝ ŝee ŝ."])[0]


@pytest.mark.parametrize(
    "family",
    [
        name if name in ("marian", "mbart") else pytest.param(name, marks=pytest.mark.slow)
        for name in ("marian", "nllb", "m2m100", "mbart", "bart")
    ],
)
def test_an_export_translates_whole_sentences_with_no_argument(family, finetune, tmp_path):
    finetune(family, *LEARNING)
    path, folder = tmp_path / "run/checkpoint_best.pt", tmp_path / "exported"
    run_export(path, "huggingface", folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (model.generation_config.num_beams, model.generation_config.max_length) == (2, 41)
    inputs = tokenizer(SENTENCES, return_tensors="pt", padding=True)
    outputs = model.generate(**inputs, num_beams=1)[:, 1 + (family != "marian") :]
    expected = Translator(path, **GREEDY).translate(SENTENCES)
    assert drop_debris(tokenizer.batch_decode(outputs, skip_special_tokens=True)) == expected
    assert_export_agrees(path, "ctranslate2", tmp_path / "fast", "La kato.")
    if family == "marian":
        assert not model.model.shared.weight[-1].any()
    card = (folder / "README.md").read_text()
    assert "license: cc-by-nc-4.0" in card
    assert f"Fine-tuned with mtdist from {family}." in card


def test_one_model_has_two_targets_and_refuses_to_guess(finetune, tmp_path):
    output = finetune("nllb", *LEARNING, languages=("--lang-pairs", "en-de,en-fr")).output
    assert 'each target begins with "fra_Latn"' in output
    translator = Translator(tmp_path / "run/checkpoint_best.pt", **GREEDY)
    german, french, spelled_out, untrained = (
        translator.translate_nbest(SENTENCES, 1, target_lang=code)
        for code in ("de", "fr", "fra_Latn", "cs")
    )
    assert german != french == spelled_out != untrained
    with pytest.raises(Exception, match="translates into de, fr"):
        translator.translate(SENTENCES)


def test_the_best_checkpoint_is_the_start_if_training_does_harm(finetune, tiny_model, tmp_path):
    output = finetune("t5", "--max-update", 2, "--lr", 100, *UNSCORED).output
    before, after = records(tmp_path / "run", "valid")
    assert (before["num_updates"], after["num_updates"]) == (0, 2)
    assert after["loss"] > before["loss"]
    assert "before the first update, on the 8 lines" in output
    assert "(+0.00)" in output
    best = read_checkpoint(tmp_path / "run/checkpoint_best.pt")
    torch.testing.assert_close(
        best.weights, load_checkpoint(tiny_model("t5")).weights, rtol=0, atol=0
    )


def test_a_second_set_shows_forgetting_in_another_direction(finetune, corpus, tmp_path, toy_pairs):
    other = tmp_path / "other.jsonl"
    other.write_text(
        "".join(json.dumps({"en": f"So {s}", "fr": t}) + "\n" for s, t in toy_pairs[:5])
    )
    entry = json.dumps({"path": str(other), "source": "en", "target": "fr"})
    (config := tmp_path / "sets.yaml").write_text(f"valid_file: [{entry}]")
    output = finetune("nllb", "--config", config, "--max-update", 2, *UNSCORED).output
    gains = output.partition("before and after fine-tuning:")[2].splitlines()[1:3]
    assert sorted(line.split()[-5] for line in gains) == ["other", "valid"]


@pytest.mark.parametrize("flags", [("--lora-rank", 2), ("--freeze", "embeddings")])
def test_a_bf16_run_resumes_exactly_without_its_base_model(flags, finetune, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("m2m100"), tmp_path / "base")
    flags = (*flags, "--precision", "bf16", "--lr-scheduler", "fixed", *UNSCORED)
    flags += ("--warmup-updates", 0, "--validate-interval-updates", 2)
    finetune(base, *flags, "--max-update", 4, save_dir="whole")
    finetune(base, *flags, "--max-update", 2)
    original = load_checkpoint(base).weights["model.shared.weight"].clone()
    shutil.rmtree(base)
    finetune(base, *flags, "--max-update", 4)
    assert_same_state(tmp_path / "run", tmp_path / "whole")
    weights = read_checkpoint(tmp_path / "run/checkpoint_last.pt").weights
    assert torch.equal(weights["model.shared.weight"], original)


def test_a_lora_run_stores_its_base_once_and_its_best_stands_alone(finetune, corpus, tmp_path):
    finetune("t5", "--lora-rank", 1, "--max-update", 4, "--save-interval-updates", 2, *UNSCORED)
    folder = tmp_path / "run"
    (base,) = folder.glob("base.*")
    working, best = folder / "checkpoint_1_4.safetensors", folder / "checkpoint_best.safetensors"
    assert best.stat().st_size - working.stat().st_size > 0.8 * base.stat().st_size
    alone = shutil.copy(best, tmp_path / "best.pt")
    base.rename(tmp_path / "away")
    assert len(Translator(alone, **GREEDY).translate(SENTENCES)) == 2
    with pytest.raises(DataError, match=f"frozen weights are in {base.name}, which is not beside"):
        Translator(working)


def test_a_new_run_starts_from_the_merged_result_of_a_lora_run(finetune, tmp_path):
    finetune("t5", "--lora-rank", 2, "--max-update", 3, "--lr", 0.01, *UNSCORED, save_dir="first")
    flags = ("--lora-rank", 3, "--max-update", 1, *UNSCORED)
    finetune(tmp_path / "first/checkpoint_last.pt", *flags)
    end, start = records(tmp_path / "first", "valid")[-1], records(tmp_path / "run", "valid")[0]
    assert start["loss"] == pytest.approx(end["loss"], abs=1e-3)
    with pytest.raises(Exception, match="fit an earlier fine-tuning"):
        run_export(tmp_path / "run/checkpoint_best.pt", "peft", tmp_path / "adapters")


def test_t5_trains_in_fp16_although_its_feed_forward_overflows(finetune, tiny_model, tmp_path):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny_model("t5"))
    with torch.no_grad():
        block = model.encoder.block[0].layer[1].DenseReluDense
        block.wi.weight *= 1000
        block.wo.weight *= 1000
    model.save_pretrained(base := shutil.copytree(tiny_model("t5"), tmp_path / "base"))
    for precision in ("fp16", "fp32"):
        finetune(base, "--precision", precision, "--max-update", 2, *UNSCORED, save_dir=precision)
    losses = [records(tmp_path / name, "valid")[-1]["loss"] for name in ("fp16", "fp32")]
    assert losses[0] == pytest.approx(losses[1], rel=0.003)


def test_evaluate_takes_a_public_model_as_it_is(tiny_model, toy_pairs, tmp_path):
    (test := tmp_path / "test.tsv").write_text("".join(f"{s}\t{t}\n" for s, t in toy_pairs[:3]))
    (result,) = evaluate([tiny_model("nllb"), tiny_model("t5")], test, s="en", t="de", max_len_b=5)
    assert len(result.systems) == 2


def test_mtdist_reads_its_own_export(in_process, corpus, finetune, tmp_path):
    shape = ("--encoder-embed-dim", 16, "--encoder-layers", 1, "--decoder-layers", 1)
    flags = ("--lang-pairs", "en-de,en-fr", "--save-dir", "native", *shape, *QUICK, *LEARNING)
    in_process.train(corpus, *flags, "--noise-share", 0).finish()
    path, folder = tmp_path / "native/checkpoint_best.pt", tmp_path / "exported"
    run_export(path, "huggingface", folder)
    found = [
        Translator(p, t="fr", **SHORT).translate_nbest(SENTENCES, 1)[0][0] for p in (path, folder)
    ]
    assert found[0] == (found[1].text, pytest.approx(found[1].score, abs=1e-4))
    finetune(folder, "--max-update", 1, *UNSCORED, languages=("--lang-pairs", "en-de,en-fr"))
    end, start = (records(tmp_path / run, "valid") for run in ("native", "run"))
    assert start[0]["nll_loss"] == pytest.approx(end[-3]["nll_loss"], abs=1e-3)


def test_two_varieties_of_a_language_are_told_apart(in_process, tiny_model, toy_text, tmp_path):
    for code, side in {"en": "en", "pt_BR": "xx", "pt_PT": "xx"}.items():
        shutil.copy(toy_text / f"valid.{side}", tmp_path / f"text.{code}")
    run = ("text", "--lang-pairs", "en-pt_BR,en-pt_PT", "--max-update", 1, "--no-save")
    run += ("--disable-validation", "--finetune-from-model")
    refusal = in_process.train(*run, tiny_model("nllb")).finish(2).output
    assert "one code for both pt_BR and pt_PT" in refusal
    output = in_process.train(*run, tiny_model("nllb"), "--add-languages", "pt_PT").finish().output
    assert 'begins with "por_Latn"' in output
    assert 'begins with "pt_PT_Zzzz"' in output
    tokenizer = load_checkpoint(tiny_model("bart")).tokenizer
    pairs = [LanguagePair("en", code) for code in ("pt_BR", "pt_PT")]
    prompt = tokenizer.with_languages(pairs).get_source_prefix(pairs[0])
    assert tokenizer.decode(prompt) == "translate English to Portuguese (Brazil):"


def test_a_run_knows_its_base_by_content_and_keeps_its_adapters_through_a_reset(
    finetune, in_process, corpus, tiny_model, tmp_path
):
    flags = ("--lora-rank", 2, "--max-update", 1, *UNSCORED)
    finetune("t5", *flags)
    copy = shutil.copytree(tiny_model("t5"), tmp_path / "copy")
    assert "done once already" in finetune(copy, *flags).output
    assert "did not start from" in finetune("flan", *flags, exit_code=3).output

    run = (corpus, "-s", "en", "-t", "de", "--save-dir", "run", *QUICK, *flags[2:])
    in_process.train(*run, "--reset-optimizer").finish()
    run_export(tmp_path / "run/checkpoint_last.pt", "peft", tmp_path / "adapters", "-s", "eng")
    assert (
        "Use --finetune-from-model"
        in in_process.train(*run, "--restore-file", copy).finish(2).output
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "nllb"])
def test_compiled_layers_give_the_same_losses(family, finetune, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    flags = (*LEARNING, "--log-interval", 1, "--checkpoint-activations")
    flags += ("--attention-dropout", 0) if family == "nllb" else ()
    finetune(family, *flags, save_dir="plain")
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert "without --compile" not in finetune(family, *flags, "--compile").output
    found, expected = (records(tmp_path / run, "train_inner")[-1] for run in ("run", "plain"))
    assert found["loss"] == pytest.approx(expected["loss"], abs=2e-3)
