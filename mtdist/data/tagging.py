"""This module gives a data-bin's sources to a model that must be told its target language."""

import numpy as np

from mtdist.data.corpus import FramedSentences, Indices, Sentences
from mtdist.text.tokenizer import LanguagePair, Tokenizer


def tag_sources(sources: Sentences, tokenizer: Tokenizer, direction: LanguagePair) -> Sentences:
    """Return the sources as the model reads them, after any tag that asks for `direction`."""
    prefix = tokenizer.get_source_prefix(direction)
    return FramedSentences(_WithoutTags(sources, tokenizer), prefix) if prefix else sources


class _WithoutTags(Sentences):
    """This sequence reads a stored language tag as unknown, so that it redirects nothing."""

    def __init__(self, stored: Sentences, tokenizer: Tokenizer) -> None:
        self._stored, self.lengths, self.checksum = stored, stored.lengths, stored.checksum
        self._tags = [tokenizer.get_source_prefix(pair) for pair in tokenizer.language_pairs]
        self._unknown = tokenizer.special_ids.unk

    def __getitem__(self, index: int) -> Indices:  # type: ignore[override]
        ids = self._stored[index]
        return np.where(np.isin(ids, self._tags), self._unknown, ids)

    def require_unchanged(self) -> None:
        self._stored.require_unchanged()
