"""This module hashes a corpus, so that a node can prove that it holds the training data.

A digest serves as a password between nodes, so it must never be logged or sent.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mtdist.data.corpus import Digest, ParallelCorpus, Sentences
from mtdist.text.subwords.marks import CONTINUATION, WORD_START
from mtdist.text.tokenizer import SIDES, Tokenizer

_SUBWORD_MARKS = re.compile(f"{WORD_START}|{CONTINUATION}$")


def compute_digests(corpus: ParallelCorpus, tokenizer: Tokenizer) -> Iterator[Digest]:
    """Yield a digest for each side of each part of the corpus."""
    for side, sentences in zip(SIDES, (corpus.source, corpus.target), strict=True):
        for part in sentences.parts:
            yield _compute_digest(part, tokenizer.list_tokens(side))


def combine_digests(digests: Iterable[Digest]) -> Digest:
    """Return a single digest that does not depend on the order of `digests`."""
    kinds = zip(*digests, strict=True)
    return Digest(*(hashlib.sha256(b"".join(sorted(set(kind)))).digest() for kind in kinds))


def _compute_digest(sentences: Sentences, tokens: Sequence[str]) -> Digest:
    spellings = np.array([_SUBWORD_MARKS.sub("", token) for token in tokens], object)
    of_text, of_ids = hashlib.sha256(), hashlib.sha256()
    for ids in sentences.iter_id_chunks():
        of_text.update("".join(spellings[ids].tolist()).encode())
        of_ids.update(ids.astype("<i4").tobytes())
    return Digest(of_text.digest(), of_ids.digest())
