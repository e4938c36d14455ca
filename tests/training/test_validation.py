import logging

import pytest
import torch
from sacrebleu import corpus_bleu

from mtdist import ConfigError, load_config
from mtdist.cluster.worker.group import Group
from mtdist.cluster.worker.supervisor_link import RestartRequested
from mtdist.config.commands.preprocess import PreprocessConfig
from mtdist.config.parsing.resolve import resolve
from mtdist.config.sections.data import DataBinConfig
from mtdist.data.batching import BatchLimits
from mtdist.data.databin.preprocess import preprocess
from mtdist.data.databin.reader import DataBin
from mtdist.decoding.beam_search import Hypothesis
from mtdist.decoding.ensemble import Ensemble
from mtdist.model.factory import build_model
from mtdist.text.dictionary import EOS, UNK
from mtdist.training.validation import validator as validation
from mtdist.training.validation.validator import Criterion, Validator, make_score

THAI = ["แมวกินปลาที่บ้าน", "หมากินข้าวและน้ำ", "หนังสืออยู่ในรถของแมว"]


@pytest.fixture(scope="module")
def thai_bin(tmp_path_factory):
    """Its target has a code that says nothing about the script."""
    folder = tmp_path_factory.mktemp("thai")
    (folder / "text.en").write_text("a b\nb c a b c a\nc a b\n" * 4)
    (folder / "text.tgt").write_text("".join(f"{line}\n" for line in THAI) * 4)
    options = {"s": "en", "t": "tgt", "spm_vocab_size": 36, "spm_model_type": "bpe"}
    options["joined_dictionary"] = True
    options |= {f"{split}pref": str(folder / "text") for split in ("train", "valid")}
    preprocess(resolve(PreprocessConfig, [], options | {"destdir": folder / "bin"}))
    return DataBin(DataBinConfig(data=folder / "bin"))


@pytest.fixture(scope="module")
def corpus(thai_bin):
    return thai_bin.open_split("valid")


def configure(**options):
    shape = {"encoder_layers": 1, "decoder_layers": 1, "encoder_embed_dim": 16}
    return load_config(data="bin", eval_bleu=True, **shape, **options)


@pytest.fixture(scope="module")
def model(thai_bin):
    return build_model(configure().model, thai_bin.tokenizer)


@pytest.fixture
def validator(thai_bin):
    def make(limits=None, **options):
        scoring, tokenizer = configure(**options).validation.scoring, thai_bin.tokenizer
        limits = limits or BatchLimits(None)
        return Validator(scoring, Criterion(0, False), tokenizer, limits, Group(), lambda: None)

    return make


@pytest.mark.parametrize(
    ("options", "bleu_tokenizer"),
    [
        ({}, "char"),
        ({"eval_tokenized_bleu": True}, "char"),
        ({"sacrebleu_tokenizer": "intl"}, "intl"),
    ],
)
def test_bleu_takes_the_tokeniser_of_the_script_or_the_named_one(
    thai_bin, corpus, model, validator, monkeypatch, caplog, options, bleu_tokenizer
):
    caplog.set_level(logging.INFO)
    (ids,) = thai_bin.tokenizer.encode_targets(THAI[:1])
    monkeypatch.setattr(validation, "beam_search", lambda *_: [[Hypothesis(ids, [], 0)]] * 12)
    expected = corpus_bleu(THAI[:1] * 12, [THAI * 4], tokenize=bleu_tokenizer).score
    assert validator(**options).validate(model, corpus)["bleu"] == pytest.approx(expected)
    assert (expected > 20) == (bleu_tokenizer == "char")
    assert f"tok:{bleu_tokenizer}" in caplog.text


def test_without_bleu_only_the_losses_are_reported(thai_bin, corpus, model):
    scoring, limits = load_config(data="bin").validation.scoring, BatchLimits(None)
    validator = Validator(scoring, Criterion(0, False), thai_bin.tokenizer, limits, Group(), bool)
    stats = validator.validate(model, corpus)
    assert "loss" in stats
    assert "bleu" not in stats


def test_unknowns_do_not_match_by_their_characters(corpus, model, validator, monkeypatch):
    unknowns = [UNK] * 4 + [EOS]
    monkeypatch.setattr(validation, "beam_search", lambda *_: [[Hypothesis(unknowns, [], 0)]] * 12)
    sources, _ = corpus.take(range(12))
    monkeypatch.setattr(
        type(corpus), "take", lambda *_: (sources, torch.tensor([unknowns] * 12).numpy())
    )
    assert validator().validate(model, corpus)["bleu"] == 0


def test_a_named_tokeniser_that_is_missing_is_refused_at_once(validator, monkeypatch):
    monkeypatch.setattr("mtdist.metrics.bleu_tokenizers.is_installed", lambda _: False)
    with pytest.raises(ConfigError, match=r"pip install 'sacrebleu\[ja\]'"):
        validator(sacrebleu_tokenizer="ja-mecab")


@pytest.mark.parametrize(("metric", "is_comparable"), [("bleu", False), ("chrf", True)])
def test_bleu_compares_only_under_the_same_tokeniser(corpus, metric, is_comparable):
    config = configure(best_checkpoint_metric=metric)
    first, second = (make_score(1, corpus, config, 0, name) for name in ("13a", "char"))
    assert first.is_comparable(second) == is_comparable


def test_the_dry_run_searches_to_the_limit_and_leaves_no_trace(
    corpus, model, validator, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    rows, step = [], Ensemble.step
    monkeypatch.setattr(Ensemble, "step", lambda e, t, *a: rows.append(len(t)) or step(e, t, *a))
    search = {"beam": 2, "max_len_b": 60, "sampling": True}
    model.train()
    random_state = torch.get_rng_state()
    validator(BatchLimits(None, 8), eval_bleu_args=search).dry_run(model, corpus)
    assert rows.count(8 * 2) == 60
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not caplog.text


def test_the_dry_run_takes_only_one_search_to_the_limit(corpus, model, validator, monkeypatch):
    lengths = []
    monkeypatch.setattr(validation, "count_padded_tokens", lambda corpus, batch: 100 / len(batch))
    monkeypatch.setattr(validation, "beam_search", lambda *a: lengths.append(a[2].min_len) or [])
    validator(BatchLimits(None, 8), eval_bleu_args={"max_len_b": 60}).dry_run(model, corpus)
    assert sorted(lengths) == [2, 60]


def test_the_dry_run_asks_for_smaller_batches(corpus, model, validator, monkeypatch):
    monkeypatch.setattr(Ensemble, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RestartRequested) as request:
        validator().dry_run(model, corpus)
    assert list(request.value.ended.memory_budgets) == ["validation"]
