"""This module runs a batched beam search that finds fairseq's hypotheses. It also samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mtdist.config.sections.decoding import SearchConfig
from mtdist.decoding.ensemble import Ensemble
from mtdist.decoding.next_token import ban_tokens, sample_tokens
from mtdist.model.cpu.library import call_kernel, has_kernels
from mtdist.model.device import move_arrays
from mtdist.model.protocol import IdLists, TranslationModel

_TOKEN_GROUPS = 128
_MAX_KERNEL_BEAM = 32  # the kernel sorts by insertion
_STEPS_BETWEEN_WAITS = 8


@dataclass(frozen=True)
class Hypothesis:
    """A hypothesis is one finished translation of a sentence."""

    tokens: list[int]
    """The ids, ending with the end-of-sentence id."""
    log_probabilities: list[float]
    score: float
    """The sum of the log probabilities, divided by the length to the power of `lenpen`."""
    reached_limit: bool = False
    """Whether the length limit ended the translation."""


@dataclass(frozen=True)
class _Beams:
    """This class holds the unfinished hypotheses. Every tensor is [sentences, beam, ...]."""

    tokens: Tensor
    log_probabilities: Tensor
    totals: Tensor
    """The sum of the log probabilities, or minus infinity where there is no hypothesis."""

    def extend(self, log_probabilities: Tensor, chosen: Tensor) -> tuple["_Beams", Tensor]:
        """Append the candidates `chosen` from beam x vocabulary. Also return their parent beams."""
        vocabulary = log_probabilities.size(-1)
        parents = chosen // vocabulary
        continued = self.take(parents)
        added = log_probabilities.flatten(1).gather(1, chosen)
        tokens = torch.cat([continued.tokens, (chosen % vocabulary)[..., None]], dim=2)
        token_scores = torch.cat([continued.log_probabilities, added[..., None]], dim=2)
        return _Beams(tokens, token_scores, continued.totals + added), parents

    def take(self, beams: Tensor) -> "_Beams":
        """Select beams within each sentence, by indices of shape [sentences, count]."""
        return self[torch.arange(len(beams), device=beams.device)[:, None], beams]

    def copy_to_host(self) -> "_Beams":
        """Start copying. The result is valid after the next wait for the device."""
        tensors = self.tokens, self.log_probabilities, self.totals
        return _Beams(*(tensor.to("cpu", non_blocking=True) for tensor in tensors))

    def __getitem__(self, index: Tensor | tuple[Tensor | slice, ...]) -> "_Beams":
        return _Beams(self.tokens[index], self.log_probabilities[index], self.totals[index])


@torch.inference_mode()
def beam_search(
    model: TranslationModel | Ensemble,
    sources: IdLists,
    config: SearchConfig,
    *,
    tags: Sequence[int] = (),
    prefixes: IdLists | None = None,
    source_width: int | None = None,
    generator: torch.Generator | None = None,
) -> list[list[Hypothesis]]:
    """Return up to `config.beam` hypotheses for each source, best first.

    The decoder first reads the `tags`. As in transformers, they cost nothing but count in the
    length that divides a score. The hypotheses do not hold them.

    The hypotheses start with the `prefixes`. A prefix that is shorter than the others ends its
    sentence. The length limit depends on the longest source, so a caller that splits a batch
    passes the whole batch's `source_width`.
    """
    ensemble = model if isinstance(model, Ensemble) else Ensemble([model])
    device, beam, ids = ensemble.device, config.beam, ensemble.special_ids
    caches = ensemble.start(sources)
    width = source_width or max(map(len, sources))
    last_step = compute_length_limit(config, width, ensemble.max_target_positions - len(tags))
    forced = _pad_prefixes(prefixes or [[] for _ in sources], ids.eos, device)

    finished: list[list[Hypothesis]] = [[] for _ in sources]
    unfinished = finished.copy()  # the same inner lists, for the sentences still in the batch
    start = torch.full((len(sources), 1, 1), ensemble.decoder_start_id, device=device)
    for tag in tags:
        ensemble.step(start.flatten(), caches, config.temperature)
        start = torch.full_like(start, tag)
    zeros = torch.zeros(start.shape, device=device)
    beams, unread = _Beams(start, zeros, zeros[..., 0]), list[_Beams]()
    for step in range(last_step + 1):
        sentences, live_beams = beams.totals.shape
        scores = ensemble.step(beams.tokens[..., -1].flatten(), caches, config.temperature)
        scores = scores.view(sentences, live_beams, -1)
        forced_token = forced[:, step] if step < forced.size(1) else None
        is_last_step = step == last_step
        ban_tokens(scores, beams.tokens[..., 1:], forced_token, config, ids, must_end=is_last_step)
        if config.sampling:
            chosen = _sample_candidates(scores, config, generator)
        else:
            chosen = _pick_best_candidates(scores, beams, beam, ids.pad)
        candidates, parents = beams.extend(scores, chosen)
        del scores  # by far the largest tensor, so let the next step reuse its memory
        ends = candidates.tokens[..., -1] == ids.eos
        ended = replace(candidates, totals=candidates.totals.where(ends, -torch.inf))
        unread.append(ended[:, :beam].copy_to_host())

        candidates.totals.masked_fill_(ends, -torch.inf)
        best = ends.byte().argsort(dim=1, stable=True)[:, :beam]
        first_rows = live_beams * torch.arange(sentences, device=device)[:, None]
        rows = parents.gather(1, best) + first_rows
        beams, kept = candidates.take(best), None
        if is_last_step or len(unread) == _count_steps_between_waits(device):
            has_more = beams.totals.isfinite().any(1).tolist()  # waits for the device
            while unread:
                _collect_finished(unread.pop(0), unfinished, config, len(tags), last_step)
            continuing = [i for i, own in enumerate(unfinished) if len(own) < beam and has_more[i]]
            if is_last_step or not continuing:
                break
            if len(continuing) < sentences:
                unfinished = [unfinished[index] for index in continuing]
                (kept,) = move_arrays(device, np.array(continuing))
                beams, rows, forced = beams[kept], rows[kept], forced[kept]
        ensemble.reorder(caches, rows.flatten(), kept)
    return [sorted(found, key=lambda hypothesis: -hypothesis.score) for found in finished]


def compute_length_limit(config: SearchConfig, source_width: int, max_target_positions: int) -> int:
    """Return the most tokens that a hypothesis may have before its end-of-sentence id."""
    return min(int(config.max_len_a * source_width + config.max_len_b), max_target_positions - 1)


@torch.inference_mode()
def score_references(
    ensemble: Ensemble, sources: IdLists, references: IdLists
) -> list[list[Hypothesis]]:
    """Return each reference as the only hypothesis, scored by its mean log probability."""
    by_sentence = ensemble.score_targets(sources, references).cpu().split([*map(len, references)])
    return [
        [Hypothesis(np.asarray(tokens).tolist(), scores.tolist(), scores.mean().item())]
        for tokens, scores in zip(references, by_sentence, strict=True)
    ]


def _count_steps_between_waits(device: torch.device) -> int:
    """A GPU loses more by a wait than by some steps of sentences that have already finished."""
    return 1 if device.type == "cpu" else _STEPS_BETWEEN_WAITS


def _pick_best_candidates(log_probabilities: Tensor, beams: _Beams, beam: int, pad: int) -> Tensor:
    """Return each sentence's best `2 * beam` indices into beam x vocabulary, best first.

    At most half of these candidates end the sentence, so a full beam remains. torch's `topk` is
    slow over a whole vocabulary, so it first sees the maximum of each group of tokens, and then
    the members of the winning groups.
    """
    sentences, live_beams, vocabulary = log_probabilities.shape
    if has_kernels(log_probabilities) and beam <= _MAX_KERNEL_BEAM:
        chosen = torch.empty(sentences, min(2 * beam, live_beams * vocabulary), dtype=torch.int64)
        tensors = log_probabilities.contiguous(), beams.totals.contiguous(), chosen
        call_kernel("pick_best", torch.float32, *tensors, *log_probabilities.shape, chosen.size(1))
        return chosen
    groups = min(_TOKEN_GROUPS, vocabulary)
    whole_rows, rest = log_probabilities.tensor_split([vocabulary - vocabulary % groups], dim=2)
    group_maxima = whole_rows.unflatten(2, (-1, groups)).amax(2)
    group_maxima[..., : rest.size(2)].clamp_(min=rest)
    winners = _topk_indices(group_maxima + beams.totals[..., None], 2 * beam)
    parents = winners // groups
    tokens = winners[..., None] % groups + torch.arange(0, vocabulary, groups, device=rest.device)
    tokens[..., -1].masked_fill_(tokens[..., -1] >= vocabulary, pad)  # pad is always banned
    members = tokens.add_(parents[..., None], alpha=vocabulary).flatten(1)
    scores = log_probabilities.flatten(1).gather(1, members).view(tokens.shape)
    totals = scores + beams.totals.gather(1, parents)[..., None]
    return members.gather(1, _topk_indices(totals, 2 * beam))


def _topk_indices(scores: Tensor, count: int) -> Tensor:
    by_sentence = scores.flatten(1)
    return by_sentence.topk(min(count, by_sentence.size(1))).indices


def _sample_candidates(
    log_probabilities: Tensor, config: SearchConfig, generator: torch.Generator | None
) -> Tensor:
    """Draw `beam` first tokens in the first step, and one token for each sample after that."""
    _, live_beams, vocabulary = log_probabilities.shape
    tokens = sample_tokens(log_probabilities, config.beam // live_beams, config, generator)
    offsets = vocabulary * torch.arange(live_beams, device=tokens.device)[:, None]
    return (tokens + offsets).flatten(1)


def _pad_prefixes(prefixes: IdLists, eos: int, device: torch.device) -> Tensor:
    grid = np.full((len(prefixes), max(map(len, prefixes))), eos)
    for index, row in enumerate(grid):
        row[: len(prefixes[index])] = prefixes[index]
    return move_arrays(device, grid)[0]


def _collect_finished(
    candidates: _Beams,
    found: list[list[Hypothesis]],
    config: SearchConfig,
    tag_count: int,
    length_limit: int,
) -> None:
    """Add one step's finished `candidates` to `found`, until a sentence has a full beam."""
    where = (candidates.totals > -torch.inf).nonzero(as_tuple=True)
    ended = candidates[where]
    columns = (where[0], ended.tokens[:, 1:], ended.log_probabilities[:, 1:], ended.totals)
    for sentence, tokens, token_scores, total in zip(*(c.tolist() for c in columns), strict=True):
        if len(found[sentence]) < config.beam:
            length = len(tokens) + tag_count
            score = total if config.unnormalized else total / length**config.lenpen
            reached_limit = len(tokens) > length_limit
            found[sentence].append(Hypothesis(tokens, token_scores, score, reached_limit))
