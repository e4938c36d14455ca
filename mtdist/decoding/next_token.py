"""This module bans the tokens that may not come next, and samples among the others.

Log probabilities are [sentences, beam, vocabulary]. As in fairseq, they are not renormalised after
a ban, so scores stay the model's own.
"""

import torch
from torch import Tensor

from mtdist.config.sections.decoding import SearchConfig
from mtdist.text.tokenizer import SpecialIds

# This score is finite, so that each sentence gets some hypothesis even if the model overflows or
# every token would repeat an n-gram.
_LOWEST_SCORE = -1e9


def ban_tokens(
    log_probabilities: Tensor,
    written: Tensor,
    forced: Tensor | None,
    config: SearchConfig,
    ids: SpecialIds,
    must_end: bool,
) -> None:
    """Ban tokens in place.

    `written` is [sentences, beam, length] and holds the tokens so far. `forced` is [sentences]
    and holds the only token that each sentence may take next.
    """
    # An overflow spoils its whole row, so one column tells whether all of them need reading.
    # On a GPU, asking would take longer than reading.
    must_read = forced is not None or not log_probabilities.is_cpu
    if must_read or not log_probabilities[..., ids.eos].isfinite().all():
        log_probabilities.nan_to_num_(_LOWEST_SCORE, neginf=_LOWEST_SCORE)
    log_probabilities[..., ids.unk] -= config.unkpen
    if must_end:
        log_probabilities[..., : ids.eos] = -torch.inf
        log_probabilities[..., ids.eos + 1 :] = -torch.inf
    elif forced is not None:
        tokens = torch.arange(log_probabilities.size(-1), device=forced.device)
        log_probabilities.masked_fill_(tokens != forced[:, None, None], -torch.inf)
    else:
        if written.size(-1) < config.min_len:
            log_probabilities[..., ids.eos] = -torch.inf
        if 0 < config.no_repeat_ngram_size <= written.size(-1):
            _ban_repeats(log_probabilities, written, config.no_repeat_ngram_size, ids.pad)
        log_probabilities[..., ids.pad] = -torch.inf


def sample_tokens(
    log_probabilities: Tensor, count: int, config: SearchConfig, generator: torch.Generator | None
) -> Tensor:
    """Draw `count` tokens independently for each hypothesis, as [sentences, beam, count]."""
    rows, tokens = log_probabilities.flatten(0, -2), None
    if config.sampling_topp > 0:
        rows, tokens = rows.sort(descending=True)
        probabilities = rows.exp()
        is_outside_nucleus = probabilities.cumsum(-1) - probabilities >= config.sampling_topp
        is_outside_nucleus[:, 0] = False  # even if the threshold rounds to 0
        rows[is_outside_nucleus] = -torch.inf
    elif config.sampling_topk > 0:
        rows, tokens = rows.topk(min(config.sampling_topk, rows.size(-1)))
    drawn = torch.multinomial(rows.softmax(-1), count, replacement=True, generator=generator)
    drawn = drawn if tokens is None else tokens.gather(1, drawn)
    return drawn.view(*log_probabilities.shape[:-1], count)


def _ban_repeats(log_probabilities: Tensor, written: Tensor, size: int, pad: int) -> None:
    """Ban the last token of every earlier n-gram that starts with the hypothesis's last tokens."""
    ngrams = written.unfold(-1, size, 1)
    repeats = (ngrams[..., :-1] == ngrams[..., -1:, 1:]).all(-1)
    # Padding is banned anyway, so it can stand for "nothing".
    log_probabilities.scatter_(-1, ngrams[..., -1].where(repeats, pad), _LOWEST_SCORE)
