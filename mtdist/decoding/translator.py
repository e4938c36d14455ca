"""Plain text in, plain text out."""

import os
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from mtdist.config.decoding import DecodingConfig, TranslateConfig
from mtdist.config.options import flatten
from mtdist.config.resolve import resolve
from mtdist.decoding.searcher import Searcher
from mtdist.files import atomic_file
from mtdist.text.dictionary import UNK
from mtdist.text.lines import STANDARD_STREAM, clean_sentence, in_chunks, read_lines
from mtdist.text.vocabulary import Vocabulary

_BUFFER_LINES = 2000


class Translator:
    """Translates with a checkpoint, which is all that it needs.

    `options` are the decoding flags of `mtdist translate`: `Translator(path, beam=4, cpu=True)`.
    """

    def __init__(self, checkpoint: str | os.PathLike[str], **options: Any) -> None:
        self._config = resolve(DecodingConfig, [], options)
        self._searcher = Searcher(Path(checkpoint), self._config)

    def translate(self, sentences: Iterable[str]) -> list[str]:
        """One translation for each sentence, in order. An empty sentence stays empty."""
        if isinstance(sentences, str):
            raise TypeError("translate takes a list of sentences, not one string")
        source, target = self._searcher.vocabularies
        encoded = [_most_familiar_ids(clean_sentence(sentence), source) for sentence in sentences]
        with_text = [index for index, ids in enumerate(encoded) if len(ids) > 1]
        translations = [""] * len(encoded)
        for index, (best, *_) in self._searcher.search([encoded[i] for i in with_text]):
            translations[with_text[index]] = target.as_text(best.tokens, self._config.remove_bpe)
        return translations


def _most_familiar_ids(sentence: str, vocabulary: Vocabulary) -> list[int]:
    """Pasted text often has odd spaces or loose accents. Fold them, unless the model knows them."""
    folded = " ".join(unicodedata.normalize("NFC", sentence).split())
    spellings = vocabulary.encode(list(dict.fromkeys([sentence, folded])))
    return min(spellings, key=lambda ids: (ids.count(UNK), len(ids)))


def translate_file(config: TranslateConfig) -> None:
    translator = Translator(config.path, **flatten(config.decoding))
    is_typed = config.input == STANDARD_STREAM and sys.stdin.isatty()
    buffer_size = config.buffer_size or (1 if is_typed else _BUFFER_LINES)
    with _opened_for_writing(config.output) as output:
        for lines in in_chunks(read_lines(config.input, config.encoding), buffer_size):
            print(*translator.translate(lines), sep="\n", file=output, flush=True)


@contextmanager
def _opened_for_writing(path: Path) -> Iterator[TextIO]:
    if path == STANDARD_STREAM:
        yield sys.stdout
    elif path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("w", encoding="utf-8") as file:
            yield file
    else:
        with atomic_file(path.resolve()) as partial, partial.open("w", encoding="utf-8") as file:
            yield file
