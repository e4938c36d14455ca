"""Raw text to ids and back, through the tokeniser and the subwords that a model was trained on."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from mtdist.config.raw_text import RawTextConfig
from mtdist.text.bpe_codes import bpe_splitter
from mtdist.text.moses import MosesTokenizer
from mtdist.text.subwords import WORD_START, SubwordModel
from mtdist.text.vocabulary import Vocabulary


class TextCodec:
    """For one language. `--bpe` takes the place of the vocabulary's own sentencepiece model."""

    def __init__(self, vocabulary: Vocabulary, config: RawTextConfig) -> None:
        self.vocabulary, self._config = vocabulary, config
        self._moses = None
        if config.tokenizer == "moses":
            self._moses = MosesTokenizer(
                vocabulary.language,
                split_dashes=not config.moses_no_dash_splits,
                escape=not config.moses_no_escape,
            )

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        if self._moses:
            sentences = [self._moses.split(sentence) for sentence in sentences]
        if split := self._split_subwords:
            return [self.vocabulary.dictionary.encode(split(s).split()) for s in sentences]
        # Scripts written for fairseq pass pieces, which must not be split a second time.
        return [
            self.vocabulary.dictionary.encode(sentence.split())
            if sentence.startswith(WORD_START)
            else ids
            for sentence, ids in zip(sentences, self.vocabulary.encode(sentences), strict=True)
        ]

    def as_symbols(self, ids: Iterable[int]) -> str:
        """What the model reads or writes, joined only if `--remove-bpe` asks."""
        return self.vocabulary.as_symbols(ids, self._config.remove_bpe)

    def as_text(self, ids: Iterable[int], unknown: str = "<unk>") -> str:
        config = self._config
        if config.bpe:
            mark = config.bpe if config.bpe == "sentencepiece" else f"{config.bpe_separator} "
            text = self.vocabulary.as_symbols(ids, mark, unknown)
        else:
            text = self.vocabulary.as_text(ids, config.remove_bpe, unknown)
        return self._moses.join(text) if self._moses else text

    @cached_property
    def _split_subwords(self) -> Callable[[str], str] | None:
        """Read when first needed, because joining subwords takes no file."""
        config = self._config
        if config.sentencepiece_model:
            model = SubwordModel.load(config.sentencepiece_model)
            return lambda sentence: " ".join(model.split([sentence])[0])
        if config.bpe and config.bpe_codes:
            return bpe_splitter(config.bpe_codes, config.bpe, config.bpe_separator)
        return None
