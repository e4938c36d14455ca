"""Batched beam search that finds fairseq's hypotheses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mtdist.config.decoding import SearchConfig
from mtdist.model.packing import Sentences, pack
from mtdist.model.transformer import Transformer
from mtdist.text.dictionary import EOS, PAD, UNK

# Finite, so that a model that overflows still ends each sentence with some hypothesis.
_NAN_LOG_PROBABILITY = -1e9


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    """With the end-of-sentence id last."""
    log_probabilities: list[float]
    score: float
    """Their sum, divided by the length to the power of the length penalty."""
    reached_limit: bool


@dataclass(frozen=True)
class _Beams:
    """Hypotheses under way. Every tensor is [sentences, beam, ...]."""

    tokens: Tensor
    log_probabilities: Tensor
    totals: Tensor

    def extend(self, log_probabilities: Tensor, count: int) -> tuple["_Beams", Tensor]:
        """Each sentence's best continuations, best first, and the beams that they continue."""
        vocabulary = log_probabilities.size(-1)
        all_totals = (log_probabilities + self.totals[..., None]).flatten(1)
        totals, chosen = all_totals.topk(min(count, all_totals.size(1)))
        parents = chosen // vocabulary
        continued = self.take(parents)
        added = log_probabilities.flatten(1).gather(1, chosen)
        tokens = torch.cat([continued.tokens, (chosen % vocabulary)[..., None]], dim=2)
        history = torch.cat([continued.log_probabilities, added[..., None]], dim=2)
        return _Beams(tokens, history, totals), parents

    def take(self, beams: Tensor) -> "_Beams":
        return self[torch.arange(len(beams), device=beams.device)[:, None], beams]

    def __getitem__(self, index: Tensor | tuple[Tensor, ...]) -> "_Beams":
        return _Beams(self.tokens[index], self.log_probabilities[index], self.totals[index])


@torch.inference_mode()
def beam_search(
    model: Transformer, sources: Sentences, config: SearchConfig
) -> list[list[Hypothesis]]:
    """For each source, up to `config.beam` hypotheses, best first."""
    device, beam = model.device, config.beam
    source = pack(sources, device)
    cache = model.decoder.start(model.encoder(source), source)
    wanted_length = int(config.max_len_a * source.is_token.size(1) + config.max_len_b)
    last_step = min(wanted_length, model.config.max_target_positions - 1)

    finished: list[list[Hypothesis]] = [[] for _ in sources]
    unfinished = finished.copy()
    start = torch.full((len(sources), 1, 1), EOS, device=device)
    zeros = torch.zeros(start.shape, device=device)
    beams = _Beams(start, zeros, zeros[..., 0])
    for step in range(last_step + 1):
        log_probabilities = model.decoder.step(beams.tokens[..., -1].flatten(), cache)
        _constrain(log_probabilities, step, last_step, config)
        # Of twice as many candidates as beams, at most half end here.
        sentences, width = beams.totals.shape
        candidates, parents = beams.extend(log_probabilities.view(sentences, width, -1), 2 * beam)
        ends = candidates.tokens[..., -1] == EOS
        _collect(candidates, ends, unfinished, config, reached_limit=step == last_step)

        going_on = [index for index, found in enumerate(unfinished) if len(found) < beam]
        if not going_on or step == last_step:
            break
        candidates.totals.masked_fill_(ends, -torch.inf)
        best = ends.byte().argsort(dim=1, stable=True)[:, :beam]
        rows = parents.gather(1, best) + width * torch.arange(sentences, device=device)[:, None]
        beams, kept = candidates.take(best), None
        if len(going_on) < sentences:
            unfinished = [unfinished[index] for index in going_on]
            kept = torch.tensor(going_on, device=device)
            beams, rows = beams[kept], rows[kept]
        cache.keep(rows.flatten(), kept)
    return [sorted(found, key=lambda hypothesis: -hypothesis.score) for found in finished]


def _constrain(log_probabilities: Tensor, step: int, last_step: int, config: SearchConfig) -> None:
    log_probabilities.nan_to_num_(_NAN_LOG_PROBABILITY)
    log_probabilities[:, PAD] = -torch.inf
    log_probabilities[:, UNK] -= config.unkpen
    if step == last_step:
        log_probabilities[:, :EOS] = -torch.inf
        log_probabilities[:, EOS + 1 :] = -torch.inf
    elif step < config.min_len:
        log_probabilities[:, EOS] = -torch.inf


def _collect(
    candidates: _Beams,
    ends: Tensor,
    found: list[list[Hypothesis]],
    config: SearchConfig,
    reached_limit: bool,
) -> None:
    """Add to `found` the candidates that end here and rank within the beam."""
    qualifies = ends & (candidates.totals > -torch.inf)
    where = qualifies[:, : config.beam].nonzero(as_tuple=True)
    ended = candidates[where]
    columns = (where[0], ended.tokens[:, 1:], ended.log_probabilities[:, 1:], ended.totals)
    for sentence, tokens, history, total in zip(*(c.tolist() for c in columns), strict=True):
        if len(found[sentence]) < config.beam:
            score = total / len(tokens) ** config.lenpen
            found[sentence].append(Hypothesis(tokens, history, score, reached_limit))
