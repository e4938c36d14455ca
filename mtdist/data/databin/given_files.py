"""This module loads what --srcdict, --tgtdict and --spm-model name, which may be a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from mtdist.config.commands.preprocess import PreprocessConfig
from mtdist.errors import ConfigError, DataError
from mtdist.text.dictionary import Dictionary
from mtdist.text.native_tokenizer import as_native
from mtdist.text.pipeline import SubwordModel, TextPipeline
from mtdist.text.subword_search import FoundSubwords, find_bpe_codes, find_sentencepiece_model
from mtdist.text.subwords.sentencepiece import SentencePieceModel
from mtdist.text.tokenizer import Tokenizer

CheckpointReader = Callable[[Path], Tokenizer | None]
"""This function returns a checkpoint's tokenizer, or None for any other file."""


class GivenFiles:
    """This class loads the dictionaries and subword models that the user gives to preprocess."""

    def __init__(self, config: PreprocessConfig, read_checkpoint: CheckpointReader) -> None:
        self._config, self._read_checkpoint = config, cache(read_checkpoint)

    @property
    def paths(self) -> list[Path]:
        dictionaries = filter(None, self._config.dictionaries.given)
        return [*dictionaries, *(self._config.subwords.spm_model or ())]

    def load_dictionary(self, sides: Sequence[int]) -> Dictionary | None:
        """Return the dictionary given for these sides, or None if it is to be counted."""
        if not (path := self._config.dictionaries.get_given_path(sides[0])):
            return None
        stored = [
            pipeline for side in sides if (pipeline := self._read_stored_pipeline(path, side))
        ]
        if not stored:
            return Dictionary.load(path)
        if stored[0].dictionary != stored[-1].dictionary:
            raise ConfigError(
                f"{path} has a dictionary for each language. Drop --joined-dictionary, and give "
                "it as both --srcdict and --tgtdict."
            )
        return stored[0].dictionary

    def load_subwords(self, side: int) -> SubwordModel | None:
        """Return --spm-model, or else the model in the checkpoint that gives the dictionary."""
        if not (paths := self._config.subwords.spm_model):
            own = self._read_stored_subwords(side)
            return own.model if own else None
        path = paths[-1] if side else paths[0]
        if not (stored := self._read_stored_pipeline(path, side)):
            return SentencePieceModel.load(path)
        if not stored.subwords:
            raise DataError(
                f"{path} holds no [{stored.language}] sentencepiece model. Drop --spm-model, or "
                "name the file that split the model's training text."
            )
        return stored.subwords

    def find_subword_models(
        self, side: int, pipeline: TextPipeline, text: Path
    ) -> Iterator[FoundSubwords]:
        """Yield the models that fit the dictionary, from its checkpoint or near the named files."""
        folders = [*(path.parent for path in self.paths), self._config.destdir, text.parent]
        if found := self._read_stored_subwords(side) or find_sentencepiece_model(pipeline, folders):
            yield found
        if not pipeline.subwords and (found := find_bpe_codes(pipeline, folders)):
            yield found

    def _read_stored_subwords(self, side: int) -> FoundSubwords | None:
        path = self._config.dictionaries.get_given_path(side)
        stored = self._read_stored_pipeline(path, side) if path else None
        if not (stored and stored.subwords):
            return None
        return FoundSubwords(stored.subwords, f"the sentencepiece model in {path}")

    def _read_stored_pipeline(self, path: Path, side: int) -> TextPipeline | None:
        """Return a checkpoint's pipeline for this side's language, or None for another file."""
        if not (tokenizer := self._read_checkpoint(path)):
            return None
        language = self._config.languages[side]
        pipelines = as_native(tokenizer).sides
        return next((each for each in pipelines if each.language == language), pipelines[side])
