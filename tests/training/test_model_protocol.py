"""A model that is not the native transformer trains, validates and translates in the engine."""

import numpy as np
import pytest
import torch

from mtdist import load_config
from mtdist.cluster.worker.group import Group
from mtdist.config.sections.decoding import SearchConfig
from mtdist.data.batching import BatchLimits
from mtdist.decoding.beam_search import beam_search, score_references
from mtdist.decoding.ensemble import Ensemble
from mtdist.training.validation.validator import Criterion, Validator
from tests.support.models import CPU
from tests.support.steps import make_step, take_update
from tests.support.word_model import T5_IDS, WordModel, WordTokenizer, build_word_model, make_corpus


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": "muon", "checkpoint_activations": True}, {"freeze": "embeddings"}],
    ids=str,
)
def test_another_model_learns_to_translate(monkeypatch, options):
    monkeypatch.setattr("mtdist.training.model_state.build_model", build_word_model)
    config = load_config(data=".", lr=0.03, eval_bleu=True, **options)
    tokenizer, group = WordTokenizer(), Group()
    train, valid = make_corpus(40, T5_IDS.eos), make_corpus(12, T5_IDS.eos, seed=1)
    step = make_step(config, tokenizer, group, CPU, "fp32")
    scoring, limits = config.validation.scoring, BatchLimits(None, 5)
    validator = Validator(scoring, Criterion(0, False), tokenizer, limits, group, lambda: None)

    validator.dry_run(step.state.gather_model(), valid)
    before = validator.validate(step.state.gather_model(), valid)
    for _ in range(60):
        take_update(step, train, np.split(np.arange(40), 2))
    after = validator.validate(step.state.gather_model(), valid)
    assert before["bleu"] < 10
    assert after["bleu"] == pytest.approx(100)
    assert after["loss"] < before["loss"] / 4


def test_the_search_takes_its_special_ids_from_the_model():
    torch.manual_seed(0)
    model = WordModel(T5_IDS)
    sources, _ = make_corpus(9, T5_IDS.eos).take(np.arange(1, 9))
    config = SearchConfig(beam=3, min_len=4, max_len_b=4, unkpen=-20)
    for found in beam_search(model, sources, config, prefixes=[[5]] * 8):
        assert found[0].tokens == [5, *[T5_IDS.unk] * 3, T5_IDS.eos]
        assert not any(T5_IDS.pad in hypothesis.tokens for hypothesis in found)


def test_forced_scores_equal_those_of_the_search():
    torch.manual_seed(0)
    model, sources = WordModel(T5_IDS), [[5, 6, 7, T5_IDS.eos]]
    ((best, *_),) = beam_search(model, sources, SearchConfig(min_len=3, max_len_b=3))
    ((forced,),) = score_references(Ensemble([model]), sources, [best.tokens])
    assert forced.log_probabilities == pytest.approx(best.log_probabilities, abs=1e-5)
