"""This module describes the vocabulary and the corpora at the start of a run from text."""

import logging
from itertools import accumulate

import numpy as np

from mtdist.data.corpus import Indices, ParallelCorpus
from mtdist.logs import escape_controls
from mtdist.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def log_vocabulary(tokenizer: Tokenizer) -> None:
    sizes = f"{tokenizer.source_size:,} source and {tokenizer.target_size:,} target tokens"
    if tokenizer.has_shared_vocabulary:
        sizes = f"{tokenizer.source_size:,} tokens, shared by all languages"
    logger.info("vocabulary: %s", sizes)


def log_judging_set(kind: str, corpus: ParallelCorpus, too_long: int = 0) -> None:
    """Log the size of a validation or test set. `too_long` pairs do not fit the model whole."""
    sizes = ", ".join(f"{part.size:,} {part.languages}" for part in corpus.parts)
    note = f", of which {too_long:,} are too long to count in the loss" if too_long else ""
    logger.info("%s set %s: %s pairs%s", kind, escape_controls(corpus.name), sizes, note)


def log_epoch(corpus: ParallelCorpus, usable: Indices) -> int:
    """Log each corpus's share of an epoch, and return how many of their pairs are not `usable`."""
    ends = np.searchsorted(usable, [0, *accumulate(part.size for part in corpus.parts)])
    rows, noisy, dropped = list[tuple[float, str]](), 0.0, 0
    for part, size in zip(corpus.parts, np.diff(ends).tolist(), strict=True):
        if part.name == "noise":
            noisy += size * part.repeats
            continue
        dropped += part.size - size
        repeats = f", each {part.repeats:.3g} times" if part.repeats != 1 else ""
        name = escape_controls(part.location)
        rows.append((size * part.repeats, f"{name}: {size:,} {part.languages} pairs{repeats}"))
    if noisy:
        rows.append((noisy, "noisy copies of these (--noise-share)"))
    total = sum(pairs for pairs, _ in rows)
    if len(rows) == 1:
        logger.info("an epoch reads %s", rows[0][1])
    else:
        logger.info(f"an epoch reads {total:,.0f} pairs:")
        for pairs, description in rows:
            logger.info(f"{pairs / total:7.1%}  {description}")
    return dropped
