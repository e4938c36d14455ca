"""This module prepares a checkpoint's tokenizer for export, so that other programs read alike."""

import logging
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import sentencepiece

from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.errors import ConfigError
from mtdist.text.accents import build_normalizer
from mtdist.text.dictionary import SPECIAL_SYMBOLS, Dictionary
from mtdist.text.lines import SEPARATORS
from mtdist.text.moses import MosesTokenizer
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import SubwordModel, TextPipeline
from mtdist.text.subword_search import (
    FoundSubwords,
    find_bpe_codes,
    find_sentencepiece_model,
    require_subwords_fit,
)
from mtdist.text.subwords.bpe import BpeCodes
from mtdist.text.subwords.marks import SENTENCEPIECE
from mtdist.text.subwords.sentencepiece import SentencePieceModel, SentencePieceSegmenter
from mtdist.text.tokenizer import LanguagePair

logger = logging.getLogger(__name__)

_PRIVATE_USE = range(0xE000, 0xF900)
_ANY_DIRECTION = LanguagePair("source", "target")
"""These stand for the languages in the file names of a model that has several directions."""


def complete_tokenizer(
    tokenizer: NativeTokenizer, config: TokenizerConfig, folders: Sequence[Path]
) -> NativeTokenizer:
    """Return `tokenizer` with every step that raw text needs.

    The subword models are those of the flags, or else the checkpoint's own, or else ones in
    `folders`. Both sides get the same kind, or neither gets one.
    """
    has_several = len(tokenizer.language_pairs) > 1
    if has_several and config.uses_moses:
        raise ConfigError(
            f"An export applies Moses's rules for one direction, but the model translates "
            f"{tokenizer.languages}. Drop --tokenizer moses, and give the export tokenized text."
        )
    models = _choose_subwords(tokenizer, config, folders) or (None, None)
    source, target = (
        replace(side, subwords=model, moses=MosesTokenizer.from_flags(side.language, config))
        for side, model in zip(tokenizer.sides, models, strict=True)
    )
    if source.sentencepiece:
        source = replace(source, subwords=embed_respellings(source))
    elif source.subwords or not source.dictionary_scheme:
        source = replace(source, composes_accents=_has_only_composed_accents(source.dictionary))
    else:
        flag = "--spm-model" if source.dictionary_scheme == SENTENCEPIECE else "--bpe-codes"
        logger.warning(
            f"the model reads subwords, but no tokenizer is known, so the export takes text "
            f"that is already segmented. Give {flag} to make it take raw text."
        )
    completed = replace(tokenizer, source=source, target=target)
    return completed.with_direction(_ANY_DIRECTION) if has_several else completed


def name_subword_file(pipeline: TextPipeline) -> str:
    """Return the name under which an export holds the pipeline's subword model."""
    language = pipeline.language
    return f"spm.{language}.model" if pipeline.sentencepiece else f"bpe.{language}.codes"


def write_subword_files(tokenizer: NativeTokenizer, folder: Path) -> None:
    """Write each side's subword model, if it has one, into `folder`."""
    for side in tokenizer.sides:
        if side.subwords:
            (folder / name_subword_file(side)).write_bytes(side.subwords.to_bytes())


def list_tags(pipeline: TextPipeline) -> list[str]:
    """Return the symbols that text may hold, and that sentencepiece must not split."""
    segmenter = pipeline.segmenter
    return sorted(segmenter.tags) if isinstance(segmenter, SentencePieceSegmenter) else []


def list_distinct_symbols(dictionary: Dictionary) -> list[str]:
    """Return a distinct name for each id. A repeated symbol keeps the id that text would get."""
    last = {symbol: index for index, symbol in enumerate(dictionary.symbols)}
    last |= {symbol: index for index, symbol in enumerate(SPECIAL_SYMBOLS)}
    return [s if last[s] == i else f"{s}#{i}" for i, s in enumerate(dictionary.symbols)]


def embed_respellings(pipeline: TextPipeline) -> SentencePieceModel:
    """Return a sentencepiece model that holds the rules which mtdist applies before the model."""
    model = pipeline.sentencepiece
    assert model
    rules = dict(model.build_segmenter(pipeline.dictionary.text_symbols).respellings)
    if model.normalize("a\tb") != model.normalize("a b"):
        rules |= dict.fromkeys(SEPARATORS, " ")
    return _edit_model(model, rules) if rules else model


def escape_spaces_in_pieces(pipeline: TextPipeline) -> TextPipeline:
    """Spell spaces such as U+00A0 with private-use characters, for programs that split at them.

    Text gets the same ids as before.
    """
    if not (model := pipeline.sentencepiece):
        return pipeline
    alphabet = set("".join([*model.symbols, *pipeline.dictionary.symbols]))
    unused = (letter for letter in map(chr, _PRIVATE_USE) if letter not in alphabet)
    escapes = dict(zip(sorted(filter(str.isspace, alphabet - {" "})), unused, strict=False))
    if not escapes:
        return pipeline
    table = str.maketrans(escapes)
    dictionary = pipeline.dictionary.map_symbols(lambda symbol: symbol.translate(table))
    return replace(pipeline, dictionary=dictionary, subwords=_edit_model(model, escapes, table))


def _choose_subwords(
    tokenizer: NativeTokenizer, config: TokenizerConfig, folders: Sequence[Path]
) -> Sequence[SubwordModel] | None:
    """Return the subword models of the source and of the target, if both have one."""
    if paths := config.spm_model or config.bpe_codes:
        model_class = SentencePieceModel if config.spm_model else BpeCodes
        models = [model_class.load(path) for path in (paths[0], paths[-1])]
        require_subwords_fit(
            tokenizer, models, "--spm-model" if config.spm_model else "--bpe-codes"
        )
        return models
    source, target = (
        side.subwords or _search(find_sentencepiece_model, side, folders)
        for side in tokenizer.sides
    )
    if not (source and target):
        if config.bpe:
            raise ConfigError(f"--bpe {config.bpe} needs --spm-model.")
        source, target = (_search(find_bpe_codes, side, folders) for side in tokenizer.sides)
    return (source, target) if source and target else None


def _search(
    find: Callable[[TextPipeline, Sequence[Path]], FoundSubwords | None],
    pipeline: TextPipeline,
    folders: Sequence[Path],
) -> SubwordModel | None:
    if not (found := find(pipeline, folders)):
        return None
    logger.info(f"the [{pipeline.language}] dictionary belongs to {found.origin}")
    return found.model


def _has_only_composed_accents(dictionary: Dictionary) -> bool:
    """Return whether NFC changes none of the dictionary's symbols, even when they are joined."""
    text = " ".join(f"a{symbol}" for symbol in dictionary.symbols)
    return not text.isascii() and unicodedata.is_normalized("NFC", text)


def _edit_model(
    model: SentencePieceModel, rules: Mapping[str, str], in_pieces: Mapping[int, str] | None = None
) -> SentencePieceModel:
    """Return a copy with more normalisation rules, and with characters replaced in its pieces."""
    from sentencepiece import sentencepiece_model_pb2 as schema  # few exports need protobuf

    proto = schema.ModelProto.FromString(model.to_bytes())  # type: ignore[attr-defined]
    if proto.normalizer_spec.precompiled_charsmap:
        own = sentencepiece.SentencePieceNormalizer(model_proto=model.to_bytes()).decompile()
        rules = {**dict(own), **rules}
    proto.normalizer_spec.MergeFromString(build_normalizer(rules).serialized_normalizer_spec())
    for piece in proto.pieces:
        piece.piece = piece.piece.translate(in_pieces or {})
    return SentencePieceModel(proto.SerializeToString())
