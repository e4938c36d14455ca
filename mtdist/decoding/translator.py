"""This module holds `Translator`, the Python interface that translates plain text."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from mtdist.config.commands.translate import TranslatorConfig
from mtdist.config.parsing.resolve import resolve
from mtdist.decoding.line_search import LineSearch, Translation
from mtdist.decoding.models import list_model_folders, load_models
from mtdist.decoding.searcher import Searcher
from mtdist.decoding.sources import make_segmenter
from mtdist.errors import ConfigError, DataError
from mtdist.text.input_encoder import InputEncoder
from mtdist.text.lines import clean_sentence
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.raw.segments import Segmenter
from mtdist.text.tokenizer import LanguagePair, Tokenizer

_SURROGATE = re.compile("[\ud800-\udfff]")


class Translator:
    """A Translator translates with a checkpoint, an ensemble ("a.pt:b.pt") or a pretrained model.

    `options` are the decoding flags of `mtdist translate`: `Translator(path, beam=4, cpu=True)`.
    A pretrained model is a Hugging Face folder, or a name on the hub.
    A fairseq checkpoint takes its dictionaries from `data="data-bin"`, or from beside itself.
    A model with several target languages needs `target_lang`, either here or in each call.
    A speech model takes the paths of audio files in place of sentences.
    """

    def __init__(self, checkpoint: str | os.PathLike[str], **options: Any) -> None:
        if not isinstance(checkpoint, str | os.PathLike):
            raise TypeError(
                "checkpoint should be a path, or several as 'a.pt:b.pt', "
                f"not {_name_type(checkpoint)}"
            )
        config, path = resolve(TranslatorConfig, [], options), Path(checkpoint)
        decoding, folders = config.decoding, list_model_folders(path, config.dictionaries.data)
        models = load_models(path, config.dictionaries, decoding.device)
        self._config, self._tokenizer = config, models.tokenizer.with_prompt(config.prompting)
        self._searcher = Searcher(models.ensemble, models.tokenizer.special_ids, decoding)
        self._encoder: InputEncoder | None = None  # a pretrained model has only its own subwords
        if isinstance(models.tokenizer, NativeTokenizer):
            self._encoder = InputEncoder(models.tokenizer, decoding.tokenizer, folders)
        else:
            self._tokenizer = self._tokenizer.with_options(decoding.tokenizer)
        self._positions = self._searcher.max_source_positions, models.ensemble.max_target_positions
        self._segmenters: dict[LanguagePair, tuple[Tokenizer, Segmenter]] = {}

    @property
    def language_pairs(self) -> tuple[LanguagePair, ...]:
        """The directions in which the model translates, each as (source, target)."""
        return self._tokenizer.language_pairs

    def translate(
        self,
        sentences: Iterable[str],
        *,
        target_lang: str | None = None,
        source_lang: str | None = None,
    ) -> list[str]:
        """Return one translation for each sentence or paragraph. An empty one stays empty."""
        found = self.translate_nbest(sentences, 1, target_lang=target_lang, source_lang=source_lang)
        return [best.text for (best,) in found]

    def translate_nbest(
        self,
        sentences: Iterable[str],
        n: int,
        *,
        target_lang: str | None = None,
        source_lang: str | None = None,
    ) -> list[list[Translation]]:
        """Return the `n` best translations of each sentence or paragraph, best first.

        `n` may be at most the beam size. A line that needs no model has a single translation.
        """
        if not isinstance(n, int):
            raise TypeError(f"n should be an int, not {_name_type(n)}")
        beam = self._config.decoding.search.beam
        if not 1 <= n <= beam:
            raise ConfigError(
                f"n is {n}, but should be from 1 to the beam size, which is {beam}. "
                "Translator(path, beam=N) sets that."
            )
        languages = self._choose_direction(source_lang, target_lang)
        checked = _check_sentences(sentences, takes_paths=self._tokenizer.reads_speech)
        lines = [*map(clean_sentence, checked)]
        return list(self._translate_in_order(lines, languages, n))

    def _choose_direction(
        self, source_lang: str | None = None, target_lang: str | None = None
    ) -> LanguagePair:
        defaults = self._config.dictionaries
        return self._tokenizer.choose_direction(
            source_lang or defaults.source_lang, target_lang or defaults.target_lang
        )

    def _translate_in_order(
        self,
        lines: list[str],
        languages: LanguagePair,
        count: int = 1,
        first_line: int = 1,
        advance: Callable[[int], None] = lambda count: None,
    ) -> Iterator[list[Translation]]:
        """Yield each line's `count` best translations as soon as all earlier lines are done.

        `first_line` numbers the lines for warnings, and `advance` counts the finished lines.
        """
        tokenizer = self._encoder.encode(lines).tokenizer if self._encoder else self._tokenizer
        segmenter = self._get_segmenter(tokenizer, languages)
        search = LineSearch(self._searcher, segmenter, dict(enumerate(lines, first_line)), advance)
        return search.run(count, sums_scores=self._config.decoding.search.unnormalized)

    def _get_segmenter(self, tokenizer: Tokenizer, languages: LanguagePair) -> Segmenter:
        """Return this direction's last segmenter, unless the input calls for other subwords."""
        if languages not in self._segmenters or self._segmenters[languages][0] is not tokenizer:
            search, splits = (
                self._config.decoding.search,
                not self._config.splitting.no_sentence_split,
            )
            segmenter = make_segmenter(tokenizer, languages, search, self._positions, splits=splits)
            self._segmenters[languages] = tokenizer, segmenter
        return self._segmenters[languages][1]


def _check_sentences(sentences: object, *, takes_paths: bool) -> Iterator[str]:
    if isinstance(sentences, str):
        raise TypeError("translate takes a list of sentences, not one string")
    if isinstance(sentences, bytes) or not isinstance(sentences, Iterable):
        raise TypeError(f"translate takes a list of sentences, not {_name_type(sentences)}")
    for index, sentence in enumerate(sentences):
        if takes_paths and isinstance(sentence, os.PathLike):
            sentence = os.fspath(sentence)
        if not isinstance(sentence, str):
            raise TypeError(
                f"sentences[{index}] should be a str, not {_name_type(sentence)}. "
                "An empty string can stand for a missing sentence."
            )
        if surrogate := _SURROGATE.search(sentence):
            raise DataError(
                f"sentences[{index}] holds {surrogate[0]!r}, which is no character. "
                "Check the encoding that the text was read with."
            )
        yield sentence


def _name_type(value: object) -> str:
    return "None" if value is None else type(value).__name__
