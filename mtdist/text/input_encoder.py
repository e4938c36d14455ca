"""This module encodes a user's input, and finds the right subword model if the text needs one."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.errors import ConfigError, DataError
from mtdist.text.native_tokenizer import NativeTokenizer, as_native
from mtdist.text.pipeline import SubwordModel
from mtdist.text.subword_search import FoundSubwords, find_bpe_codes, find_sentencepiece_model
from mtdist.text.subwords.bpe import BpeCodes
from mtdist.text.subwords.marks import SENTENCEPIECE
from mtdist.text.subwords.sentencepiece import SentencePieceModel
from mtdist.text.tokenizer import (
    MAX_UNKNOWN_SHARE,
    MIN_TOKENS_TO_JUDGE,
    Tokenizer,
    measure_unknown_share,
)

logger = logging.getLogger(__name__)


class EncodedInput(NamedTuple):
    """This tuple holds source ids, and the tokenizer that must decode their translations."""

    ids: list[list[int]]
    tokenizer: Tokenizer


class _Fallback(NamedTuple):
    """A fallback is a tokenizer with a better subword model, which was found at `origin`."""

    tokenizer: NativeTokenizer
    origin: str


class InputEncoder:
    """This class encodes source text as the flags say, unless too many tokens would be unknown.

    The encoder then falls back on a better subword model for all later raw text: the checkpoint's
    own if --bpe replaced it, or one in `folders`. Text that is in subwords is never split again.
    """

    def __init__(
        self, tokenizer: Tokenizer, config: TokenizerConfig, folders: Iterable[Path] = ()
    ) -> None:
        self._stored = self._default = as_native(tokenizer).with_options(config)
        if subwords := _load_flagged_subwords(config):
            source = replace(self._stored.source, subwords=subwords)
            self._default = replace(self._stored, source=source)
        self._has_bpe_flag, self._folders = bool(subwords), list(folders)
        self._uses_fallback = False

    def encode(self, sentences: Sequence[str]) -> EncodedInput:
        """Return the ids of source sentences, and the tokenizer that was chosen for them."""
        if not self._uses_fallback:
            ids = self._default.encode(sentences)
            self._uses_fallback = self._needs_fallback(sentences, ids)
            if not self._uses_fallback:
                return EncodedInput(ids, self._default)
        fallback = self._choose_fallback(sentences)
        tokenizer = fallback.tokenizer if fallback else self._default
        return EncodedInput(tokenizer.encode(sentences), tokenizer)

    def _needs_fallback(self, sentences: Sequence[str], ids: list[list[int]]) -> bool:
        """Return whether `ids` hold too many unknowns, and the fallback would leave fewer."""
        special_ids = self._default.special_ids
        share = measure_unknown_share(ids, special_ids)
        if not self._default.source.may_need_other_subwords(sentences, share):
            return False
        if not (fallback := self._choose_fallback(sentences)):
            return False
        try:
            new_ids = fallback.tokenizer.encode(sentences)
        except ConfigError:  # subword-nmt is missing, and a few unknowns are no reason to stop
            if share > MAX_UNKNOWN_SHARE and sum(map(len, ids)) > MIN_TOKENS_TO_JUDGE:
                raise
            return False
        if self._has_bpe_flag:  # shorter subwords alone lower the share, and must not overrule it
            old, new = (sum(s.count(special_ids.unk) for s in each) for each in (ids, new_ids))
            is_better = new < old
        else:
            is_better = measure_unknown_share(new_ids, special_ids) < share
        if is_better:
            logger.info(
                f"{share:.0%} of the input would be unknown, so {fallback.origin} splits it"
            )
        return is_better

    def _choose_fallback(self, sentences: Sequence[str]) -> _Fallback | None:
        """Return the fallback, if there is one and the sentences hold raw text."""
        fallback = self._fallback
        return (
            None if not fallback or fallback.tokenizer.source.is_segmented(sentences) else fallback
        )

    @cached_property
    def _fallback(self) -> _Fallback | None:
        if not (found := self._find_subwords()):
            return None
        source, target = (replace(side, subword_mark=None) for side in self._stored.sides)
        if isinstance(found.model, BpeCodes):
            target = replace(target, subword_mark=found.model.mark)
        elif not target.subwords and target.dictionary_scheme == SENTENCEPIECE:
            # All sentencepiece models join pieces alike, so the source's model serves the target.
            target = replace(target, subwords=found.model)
        source = replace(source, subwords=found.model)
        return _Fallback(replace(self._stored, source=source, target=target), found.origin)

    def _find_subwords(self) -> FoundSubwords | None:
        source, folders = self._stored.source, self._folders
        if source.subwords:
            own = FoundSubwords(source.subwords, "the checkpoint's own sentencepiece model")
            return own if self._has_bpe_flag else None
        return find_sentencepiece_model(source, folders) or find_bpe_codes(source, folders)


def _load_flagged_subwords(config: TokenizerConfig) -> SubwordModel | None:
    """Return the source's subword model that --spm-model or --bpe-codes names, if either does."""
    if config.spm_model:
        return SentencePieceModel.load(config.spm_model[0])
    if not config.bpe_codes:
        return None
    codes = BpeCodes.load(config.bpe_codes[0])
    if codes.tool != config.bpe:
        raise DataError(f"{codes.path} holds no {config.bpe} merges. Try --bpe {codes.tool}.")
    return replace(codes, separator=config.bpe_separator)
