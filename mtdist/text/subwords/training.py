"""This module trains a sentencepiece model on a bounded sample of a corpus."""

import io
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sentencepiece

from mtdist.config.sections.tokenizer import SubwordConfig
from mtdist.errors import ConfigError, DataError
from mtdist.text.accents import ODD_SPACES, build_normalizer, list_compositions
from mtdist.text.lines import SEPARATORS
from mtdist.text.subwords.marks import SENTENCEPIECE, detect_subwords
from mtdist.text.subwords.sentencepiece import SentencePieceModel

# Unigram training sums floats in an order that depends on the thread count. A fixed count lets
# every node make the same model from the same text.
_TRAINING_THREADS = 8
_LINES_TO_CHECK = 10_000
_SPELLING_SETTINGS = {"byte_fallback": True, "split_digits": True, "hard_vocab_limit": False}

# sentencepiece leaves out a line that is longer than this, or that holds its mark for unknowns.
_MAX_LINE_BYTES = 4192
_RESERVED_MARK = "\u2585"
# A character takes at most four bytes. A part ends at a space if it has one.
_PART_OF_LINE = re.compile(r".{1,1000}(?: |$)|.{1000}")


def sample_sentences(sentences: Iterable[str], size: int) -> list[str]:
    """Draw a seeded sample in one pass. A line that is too long for training counts as several."""
    generator = random.Random(0)
    sample: list[str] = []
    for seen, sentence in enumerate(_cut_long_lines(sentences), start=1):
        if seen <= size:
            sample.append(sentence)
        elif (slot := generator.randrange(seen)) < size:
            sample[slot] = sentence
    return sample


def train_sentencepiece(
    sample: Sequence[str],
    config: SubwordConfig,
    *,
    spells_any_text: bool = False,
    symbols: Sequence[str] = (),
) -> SentencePieceModel:
    """Train a model on the result of `sample_sentences`. Python handles no signal meanwhile.

    A model that `spells_any_text` has byte fallback and single digits, which are easy to copy. It
    has fewer pieces than were asked for if the text cannot fill them. `symbols` are never split.
    """
    if not sample:
        raise DataError("The training text has no sentence to train sentencepiece on.")
    # If one of two languages is in pieces, then half of their joint sample is.
    checked = sample[:: max(1, len(sample) // _LINES_TO_CHECK)]
    if sum(detect_subwords([line]) == SENTENCEPIECE for line in checked) > len(checked) / 3:
        raise DataError(
            "The training text is in sentencepiece's pieces already. Drop --spm-vocab-size, or "
            "give the raw text."
        )
    model = io.BytesIO()
    settings: dict[str, Any] = dict(_SPELLING_SETTINGS) if spells_any_text else {}
    if symbols:
        settings["user_defined_symbols"] = list(symbols)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            vocab_size=config.spm_vocab_size,
            model_type=config.spm_model_type,
            character_coverage=config.spm_character_coverage,
            # The default, NFKC, would respell the text that the model learns to write.
            normalizer=build_normalizer(_choose_normalization_rules(sample)),
            **settings,
            num_threads=_TRAINING_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise _explain_training_error(str(error), config) from None
    return SentencePieceModel(model.getvalue())


def _cut_long_lines(sentences: Iterable[str]) -> Iterator[str]:
    for sentence in sentences:
        sentence = sentence.replace(_RESERVED_MARK, " ")
        if len(sentence.encode()) > _MAX_LINE_BYTES:
            yield from _PART_OF_LINE.findall(sentence)
        elif sentence:
            yield sentence


def _choose_normalization_rules(sample: Sequence[str]) -> dict[str, str]:
    """Return the rules that the model stores, so that any program reads text as mtdist does."""
    unseen = [space for space in ODD_SPACES if not any(space in sentence for sentence in sample)]
    return list_compositions() | dict.fromkeys([*unseen, *SEPARATORS], " ")


def _explain_training_error(message: str, config: SubwordConfig) -> ConfigError:
    flag = f"--spm-vocab-size {config.spm_vocab_size}"
    if most := re.search(r"set it to a value <= (\d+)", message):
        return ConfigError(f"{flag} is more than this text can fill. Use {most[1]} or less.")
    if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", message):
        return ConfigError(
            f"{flag} cannot hold this text's characters. "
            f"Use {least[1]} or more, or lower --spm-character-coverage."
        )
    return ConfigError(f"sentencepiece cannot train with {flag}: {message}")
