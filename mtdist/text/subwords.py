"""Training and applying sentencepiece, and joining subwords again."""

import io
import random
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import sentencepiece

from mtdist.config.preprocess import SubwordConfig
from mtdist.errors import ConfigError, DataError

WORD_START = "\u2581"
_WORD_BOUNDARIES = {"sentencepiece": WORD_START, "wordpiece": "_", "letter": "|", "_EOW": "_EOW"}

# Unigram training sums floats in an order that depends on the thread count. A fixed count lets
# every node make the same model from the same text.
_TRAINING_THREADS = 8
_MAX_TRAINING_LINE_BYTES = 4192  # sentencepiece's own limit
_MIN_MARKED_SHARE = 0.005


class SubwordModel:
    def __init__(self, serialized: bytes, origin: str = "the sentencepiece model") -> None:
        self.serialized = serialized
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(serialized)
        except RuntimeError:
            raise DataError(
                f"{origin} is not a sentencepiece model. Pass the .model file, not the .vocab."
            ) from None

    @classmethod
    def load(cls, path: Path) -> "SubwordModel":
        try:
            return cls(path.read_bytes(), str(path))
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None

    @classmethod
    def train(cls, sentences: Iterable[str], config: SubwordConfig) -> "SubwordModel":
        usable = (s for s in sentences if 0 < len(s.encode()) <= _MAX_TRAINING_LINE_BYTES)
        sample = _reservoir_sample(usable, config.spm_sample_lines)
        if not sample:
            raise DataError("The training text has no sentence to train sentencepiece on.")
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sample),
                model_writer=model,
                vocab_size=config.spm_vocab_size,
                model_type=config.spm_model_type,
                character_coverage=config.spm_character_coverage,
                # The default, NFKC, would respell the text that the model learns to write.
                normalization_rule_name="identity",
                num_threads=_TRAINING_THREADS,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            raise _training_error(str(error), config) from None
        return cls(model.getvalue())

    def split(self, sentences: Sequence[str]) -> list[list[str]]:
        """A character that has no piece comes back as itself."""
        return list(self._processor.encode(list(sentences), out_type=str, num_threads=1))

    def join(self, pieces: Sequence[str]) -> str:
        # sentencepiece would turn "<unk>" into " ?? ", but passes through what it does not know.
        stand_in = "\0unk\0"
        text = self._processor.decode_pieces([stand_in if p == "<unk>" else p for p in pieces])
        return str(text).replace(stand_in, "<unk>").strip()

    def first_respelling(self, sentences: Sequence[str]) -> tuple[str, str] | None:
        """A word that the model's normalisation changes, and what it becomes."""
        words = list(dict.fromkeys(" ".join(sentences).split()))
        spellings = zip(words, map(self.join, self.split(words)), strict=True)
        return next(((word, after) for word, after in spellings if word != after), None)

    def pieces(self) -> list[str]:
        """Every piece that text can be split into."""
        model = self._processor
        return [
            model.id_to_piece(index)
            for index in range(model.get_piece_size())
            if not (model.is_control(index) or model.is_unknown(index))
        ]


def marking_of(symbols: Sequence[str]) -> str | None:
    """How these symbols, of a text or a dictionary, were cut from words, if they were."""
    marked = {
        "sentencepiece": sum(symbol.startswith(WORD_START) for symbol in symbols),
        "BPE (@@)": sum(symbol.endswith("@@") for symbol in symbols),
    }
    commonest = max(marked, key=marked.__getitem__)
    return commonest if marked[commonest] > _MIN_MARKED_SHARE * len(symbols) else None


def remove_marks(text: str, mark: str) -> str:
    """Join space-separated subwords, as fairseq's `--remove-bpe MARK` does."""
    if boundary := _WORD_BOUNDARIES.get(mark):
        return text.replace(" ", "").replace(boundary, " ").strip()
    if mark == "silence":
        return " ".join(text.replace("<SIL>", "").split())
    continuation = "@@ " if mark == "subword_nmt" else mark
    return (text + " ").replace(continuation, "").rstrip()


def _reservoir_sample(items: Iterable[str], size: int) -> list[str]:
    generator = random.Random(0)
    sample: list[str] = []
    for seen, item in enumerate(items, start=1):
        if seen <= size:
            sample.append(item)
        elif (slot := generator.randrange(seen)) < size:
            sample[slot] = item
    return sample


def _training_error(message: str, config: SubwordConfig) -> ConfigError:
    flag = f"--spm-vocab-size {config.spm_vocab_size}"
    if most := re.search(r"set it to a value <= (\d+)", message):
        return ConfigError(f"{flag} is more than this text can fill. Use {most[1]} or less.")
    if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", message):
        return ConfigError(
            f"{flag} cannot hold this text's characters. "
            f"Use {least[1]} or more, or lower --spm-character-coverage."
        )
    return ConfigError(f"sentencepiece cannot train with {flag}: {message}")
