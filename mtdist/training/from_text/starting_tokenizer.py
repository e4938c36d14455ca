"""This module fits a checkpoint's tokenizer to the text of a run, or says why that cannot work."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mtdist.data.databin.indexed import IndexedSentences
from mtdist.data.prepared.preparer import PreparedData
from mtdist.data.prepared.token_ids import locate_ids
from mtdist.errors import ConfigError, DataError
from mtdist.text.directions import Directions, are_swapped, merge_directions
from mtdist.text.native_tokenizer import as_native
from mtdist.text.pipeline import TextPipeline
from mtdist.text.subword_search import find_sentencepiece_model, require_subwords_fit
from mtdist.text.subwords.marks import SENTENCEPIECE
from mtdist.text.subwords.sentencepiece import SentencePieceModel
from mtdist.text.tokenizer import SIDES, Tokenizer, measure_unknown_share

logger = logging.getLogger(__name__)

# A model learns to write the unknowns that it is trained on, so these are stricter than for input.
_MAX_UNKNOWN_SHARE, _NOTABLE_UNKNOWN_SHARE = 0.05, 0.001
_SAMPLE_SENTENCES = 1000


def adopt_directions(
    stored: Tokenizer, trained: Directions, origin: Path, *, is_continued: bool
) -> Tokenizer:
    """Return the tokenizer of `origin` for a run on the `trained` directions."""
    known = stored.language_pairs
    mismatch = f"{origin} translates {stored.languages}, but the text is {_join(trained)}."
    if are_swapped(known, trained):
        raise DataError(
            f"{mismatch} Check --source-lang and --target-lang.\nTo train both directions, pass "
            f"--lang-pairs {trained[0].target}-{trained[0].source},{trained[0]}."
        )
    merged = merge_directions(known, trained)
    if is_continued and set(merged) != set(known):
        raise DataError(
            f"{mismatch}\nChoose another --save-dir. To start from this model there, pass "
            f"--finetune-from-model {shlex.quote(str(origin))}."
        )
    if untrained := [pair for pair in merged if pair not in trained]:
        logger.warning(
            f"the model keeps {_join(untrained)}, but may forget what the text does not hold"
        )
    return stored.with_languages(merged)


def adopt_subwords(stored: Tokenizer, spm_files: Sequence[Path], origin: Path) -> Tokenizer:
    """Return a tokenizer that splits raw text, by its own model, `spm_files` or one beside it."""
    tokenizer = as_native(stored)
    if not spm_files:
        return tokenizer.map_sides(lambda side: _find_subwords(side, origin))
    models = [SentencePieceModel.load(path) for path in (spm_files[0], spm_files[-1])]
    given = list(zip(tokenizer.sides, models, strict=True))
    if any(side.subwords and side.subwords.symbols != model.symbols for side, model in given):
        raise ConfigError(f"{origin} has another sentencepiece model of its own. Drop --spm-model.")
    if not all(side.subwords for side in tokenizer.sides):
        require_subwords_fit(tokenizer, models, "--spm-model")
    source, target = (replace(side, subwords=side.subwords or model) for side, model in given)
    return replace(tokenizer, source=source, target=target)


def require_known_text(data: PreparedData, tokenizer: Tokenizer, origin: Path) -> None:
    """Refuse a corpus if the tokenizer of `origin` cannot spell much of one of its sides."""
    for index, part in enumerate(data.manifest.training):
        if not data.ids.parts[index].unknown_tokens:
            continue
        for side, language in zip(SIDES, part.languages, strict=True):
            prefix = locate_ids(data.ids.folder, index, side, is_noisy=False)
            ids = IndexedSentences(
                prefix, len(tokenizer.list_tokens(side)), tokenizer.special_ids.eos
            )
            sample = range(0, len(ids), max(1, len(ids) // _SAMPLE_SENTENCES))
            share = measure_unknown_share((ids[n].tolist() for n in sample), tokenizer.special_ids)
            finding = (
                f"{share:.1%} of the [{language}] tokens in {part.name} are unknown to {origin}"
            )
            if share > _MAX_UNKNOWN_SHARE:
                raise DataError(
                    f"{finding}, and the limit is {_MAX_UNKNOWN_SHARE:.0%}.\nIts vocabulary cannot "
                    "spell this text. Check the languages, or train a new model."
                )
            if share > _NOTABLE_UNKNOWN_SHARE:
                logger.warning(f"{finding}, and are trained as <unk>")


def _find_subwords(side: TextPipeline, origin: Path) -> TextPipeline:
    if side.subwords:
        return side
    if found := find_sentencepiece_model(side, [origin.parent]):
        logger.info(f"the [{side.language}] dictionary belongs to {found.origin}")
        return replace(side, subwords=found.model)
    if side.dictionary_scheme == SENTENCEPIECE:
        raise DataError(
            f"{origin} reads sentencepiece's pieces, but lacks the model that splits raw text "
            "into them. Give it as --spm-model."
        )
    path = shlex.quote(str(origin))
    raise DataError(
        f"{origin} reads {side.dictionary_scheme or 'words'} that another tool has split, so it "
        "cannot train on raw text.\nSplit the text with that tool, preprocess it with "
        f"--srcdict {path} --tgtdict {path}, and train on the data-bin."
    )


def _join(directions: Directions) -> str:
    return ",".join(map(str, directions))
