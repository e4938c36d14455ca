"""This module finds and checks the subword model that a dictionary was made with."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mtdist.errors import DataError
from mtdist.text.dictionary import Dictionary
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import SubwordModel, TextPipeline
from mtdist.text.subwords.bpe import BpeCodes
from mtdist.text.subwords.marks import BPE_SCHEME, CONTINUATION, looks_like_tag
from mtdist.text.subwords.sentencepiece import SentencePieceModel

SENTENCEPIECE_PATTERNS = ("*.model", "*.spm")
# fairseq's scripts write "code", its released models have "bpecodes", and a language may follow.
BPE_PATTERNS = ("code", "*codes", "code.??", "*codes.??", "*codes.???")

_MIN_COVERAGE = 0.95  # a dictionary that fairseq counted also lists runs of rare characters
# The right subword model may lack tags and user symbols. A wrong one lacks far more.
_MIN_GIVEN_COVERAGE = 0.8
_MAX_MODEL_BYTES = 2**26  # a larger *.model holds a network's weights


class FoundSubwords(NamedTuple):
    """This tuple holds a subword model, and its `origin` as messages name it."""

    model: SubwordModel
    origin: str


def find_sentencepiece_model(
    pipeline: TextPipeline, folders: Sequence[Path]
) -> FoundSubwords | None:
    """Return the sentencepiece model in `folders` that made the pipeline's dictionary, if any."""
    for folder in folders:
        path = folder / f"spm.{pipeline.language}.model"
        with suppress(DataError):
            neighbour = Dictionary.load(folder / f"dict.{pipeline.language}.txt")
            if not neighbour.find_conflict(pipeline.dictionary):
                return FoundSubwords(SentencePieceModel.load(path), str(path))
    paths = _list_files(folders, SENTENCEPIECE_PATTERNS)
    return _pick_best_fit(SentencePieceModel, paths, pipeline.dictionary)


def find_bpe_codes(pipeline: TextPipeline, folders: Sequence[Path]) -> FoundSubwords | None:
    """Return the BPE codes in `folders` that made the pipeline's dictionary, if any."""
    if pipeline.dictionary_scheme != BPE_SCHEME:
        return None
    return _pick_best_fit(BpeCodes, _list_files(folders, BPE_PATTERNS), pipeline.dictionary)


def require_subwords_fit(
    tokenizer: NativeTokenizer, models: Sequence[SubwordModel], flag: str
) -> None:
    """Refuse subword models that cannot make most of their side's dictionary."""
    known = [set(model.symbols) for model in models]
    if tokenizer.has_shared_vocabulary:
        known = [known[0] | known[1]] * 2
    for side, makeable in zip(tokenizer.sides, known, strict=True):
        # Any subword model passes a lone character through, so those tell nothing.
        symbols = [s for s in side.dictionary.text_symbols if len(s.removesuffix(CONTINUATION)) > 1]
        missing = [symbol for symbol in symbols if symbol not in makeable]
        if len(missing) > (1 - _MIN_GIVEN_COVERAGE) * len(symbols):
            raise DataError(
                f"{flag} did not segment this model's [{side.language}] text: it cannot make "
                f"{len(missing)} of the dictionary's {len(symbols)} subwords, such as "
                f"{missing[0]!r}.\nGive the file that did, or one a side as SOURCE,TARGET."
            )


def _pick_best_fit(
    model_class: type[SubwordModel], paths: Iterable[Path], dictionary: Dictionary
) -> FoundSubwords | None:
    """Return the smallest model among those that make the most of the dictionary's subwords."""
    # Tags and lone characters say nothing about the subword model.
    stems = {symbol: symbol.removesuffix(CONTINUATION) for symbol in dictionary.text_symbols}
    wanted = {
        symbol for symbol, stem in stems.items() if len(stem) > 1 and not looks_like_tag(stem)
    }
    best, best_fit = None, (0, 0)
    for path in paths:
        with suppress(DataError):
            model = model_class.load(path)
            symbols = model.symbols
            if (fit := (len(wanted.intersection(symbols)), -len(symbols))) > best_fit:
                best, best_fit = FoundSubwords(model, str(path)), fit
    return best if best_fit[0] > _MIN_COVERAGE * len(wanted) else None


def _list_files(folders: Iterable[Path], patterns: Sequence[str]) -> Iterator[Path]:
    for folder in dict.fromkeys(folders):
        for path in sorted({path for pattern in patterns for path in folder.glob(pattern)}):
            with suppress(OSError):
                if path.is_file() and path.stat().st_size <= _MAX_MODEL_BYTES:
                    yield path
