import itertools

import pytest
import torch

from mtdist.config.sections.decoding import SearchConfig
from mtdist.decoding.beam_search import _Beams, _pick_best_candidates, beam_search, score_references
from mtdist.decoding.ensemble import Ensemble
from mtdist.text.dictionary import EOS, PAD, UNK
from tests.support.faults.gpu_path import remove_kernels
from tests.support.like_a_gpu import META, LikeAGpu
from tests.support.models import random_model, random_sentences
from tests.support.plain_model import PlainModel

SOURCES = random_sentences(12, seed=1, vocabulary=8)


@pytest.fixture(autouse=True, params=["kernels", "torch"])
def _both_paths(request, monkeypatch):
    if request.param == "torch":
        remove_kernels(monkeypatch)


@pytest.fixture
def model():
    return random_model(vocabulary=8).eval()


def log_probabilities(model, source, tokens):
    logits = PlainModel(model).logits([source], [[EOS, *tokens[:-1]]])[0]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()


def test_a_beam_wide_enough_for_everything_ranks_everything(model):
    words = [token for token in range(8) if token not in (PAD, EOS)]
    everything = [[*w, EOS] for n in (1, 2) for w in itertools.product(words, repeat=n)]
    scores = {
        tuple(tokens): sum(log_probabilities(model, SOURCES[0], tokens)) / len(tokens) ** 0.6
        for tokens in everything
    }
    (found,) = beam_search(model, SOURCES[:1], SearchConfig(beam=64, max_len_b=2, lenpen=0.6))
    assert [tuple(h.tokens) for h in found] == sorted(scores, key=scores.get, reverse=True)
    assert [h.score for h in found] == pytest.approx(sorted(scores.values())[::-1], abs=1e-4)


def test_a_sentence_gets_the_same_hypotheses_in_any_batch(model):
    config = SearchConfig(beam=3, max_len_b=15)
    together = beam_search(model, SOURCES, config)
    assert len({max(len(h.tokens) for h in found) for found in together}) > 1, "none left early"
    for source, found in zip(SOURCES, together, strict=True):
        (alone,) = beam_search(model, [source], config)
        assert [h.tokens for h in found] == [h.tokens for h in alone]
        wanted = log_probabilities(model, source, found[0].tokens)
        assert found[0].log_probabilities == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 3}, {"beam": 7, "max_len_b": 10}])
def test_waiting_seldom_gives_the_same_hypotheses(model, monkeypatch, options):
    def search():
        config = SearchConfig(**{"max_len_b": 30} | options)
        found = beam_search(model, SOURCES, config, prefixes=[[4, 5], [4], *[[6, 6]] * 10])
        return [[(h.tokens, h.reached_limit) for h in hypotheses] for hypotheses in found]

    expected = search()
    monkeypatch.setattr("mtdist.decoding.beam_search._count_steps_between_waits", lambda _: 8)
    assert search() == expected


def test_a_gpu_is_waited_for_once_in_eight_steps(model):
    with LikeAGpu() as gpu:  # where no sentence ends
        beam_search(model.to(META), SOURCES, SearchConfig(max_len_b=23, no_repeat_ngram_size=3))
    assert gpu.waits == 3


def test_length_limits(model):
    for found in beam_search(model, SOURCES, SearchConfig(min_len=4, max_len_b=6)):
        assert all(5 <= len(h.tokens) <= 7 for h in found)
        assert all(h.reached_limit == (len(h.tokens) == 7) for h in found)


def test_output_never_outgrows_learned_positions():
    model = random_model(decoder_learned_pos=True, max_target_positions=5).eval()
    found = beam_search(model, SOURCES, SearchConfig(min_len=50))
    assert {len(h.tokens) for hypotheses in found for h in hypotheses} == {5}


@pytest.mark.parametrize(("penalty", "appears"), [(-20, True), (20, False)])
def test_the_unknown_penalty(model, penalty, appears):
    found = beam_search(model, SOURCES, SearchConfig(unkpen=penalty, max_len_b=5))
    assert {UNK in best.tokens for best, *_ in found} == {appears}


def test_a_model_that_overflows_still_ends_every_sentence(model):
    model.decoder.output_projection.weight.data.fill_(torch.nan)
    found = beam_search(model, SOURCES, SearchConfig(max_len_b=3))
    assert [best.tokens[-1] for best, *_ in found] == [EOS] * len(SOURCES)


def test_unnormalized_scores_are_sums(model):
    for found in beam_search(model, SOURCES, SearchConfig(unnormalized=True, max_len_b=6)):
        sums = [sum(h.log_probabilities) for h in found]
        assert [h.score for h in found] == pytest.approx(sorted(sums, reverse=True), abs=1e-4)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_exactly_the_repeated_ngrams_are_banned(model, size):
    def repeats(tokens):
        ngrams = [tuple(tokens[i : i + size]) for i in range(len(tokens) - size + 1)]
        return len(set(ngrams)) < len(ngrams)

    wide = {"beam": 6**4, "min_len": 4, "max_len_b": 4}
    (everything,) = beam_search(model, SOURCES[:1], SearchConfig(**wide))
    allowed = [h.tokens for h in everything if not repeats(h.tokens)]
    (found,) = beam_search(model, SOURCES[:1], SearchConfig(no_repeat_ngram_size=size, **wide))
    assert len(allowed) < len(everything)
    assert sorted(h.tokens for h in found if h.score > -1e6) == sorted(allowed)


def test_a_sentence_ends_even_if_every_token_would_repeat(model):
    config = SearchConfig(no_repeat_ngram_size=1, min_len=10, max_len_b=10)
    assert {len(best.tokens) for best, *_ in beam_search(model, SOURCES, config)} == {11}


def test_an_ensemble_of_unlike_shapes_averages_probabilities(model):
    shape = {"encoder_embed_dim": 32, "decoder_layers": 1, "max_target_positions": 6}
    other = random_model(vocabulary=8, **shape).eval()
    ensemble = Ensemble([model, other])
    best = [found[0] for found in beam_search(ensemble, SOURCES, SearchConfig(min_len=9))]
    scored = score_references(ensemble, SOURCES, [h.tokens for h in best])
    for source, searched, (forced,) in zip(SOURCES, best, scored, strict=True):
        each = torch.tensor([log_probabilities(m, source, searched.tokens) for m in (model, other)])
        wanted = each.exp().mean(0).log().tolist()
        assert len(wanted) == 6
        assert searched.log_probabilities == pytest.approx(wanted, abs=1e-4)
        assert forced.log_probabilities == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("vocabulary", [8, 128, 129, 1000, 1023])
def test_the_best_candidates_are_found_whatever_the_vocabularys_size(vocabulary):
    seeded = torch.Generator().manual_seed(1)
    scores, totals = (torch.randn(50, 3, *rest, generator=seeded) for rest in ([vocabulary], []))
    scores[::2, :, -1] += 3
    scores[..., PAD] = -torch.inf
    found = _pick_best_candidates(scores, _Beams(None, None, totals), beam=3, pad=PAD)
    assert found.equal((scores + totals[..., None]).flatten(1).topk(6).indices)
