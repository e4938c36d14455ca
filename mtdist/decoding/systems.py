"""This module opens the systems that `evaluate` compares. Only a model makes it import torch."""

import gc
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from mtdist.checkpoint.file_types import is_checkpoint, is_hub_name
from mtdist.config.commands.evaluate import EvaluationConfig
from mtdist.config.commands.translate import TranslatorConfig
from mtdist.config.options import flatten
from mtdist.config.value_types import UserPath
from mtdist.errors import ConfigError
from mtdist.metrics.evaluation_sets import EvaluationSet
from mtdist.terminal import show_progress_bar
from mtdist.text.lines import clean_sentence, read_sentences
from mtdist.text.tokenizer import LanguagePair, Tokenizer

logger = logging.getLogger(__name__)

_PATH: TypeAdapter[Path] = TypeAdapter(UserPath)

System = str | os.PathLike[str] | Sequence[str]
"""A system is the path of a model or of a file of translations, or a list of translations."""
Systems = str | os.PathLike[str] | Sequence[System] | Mapping[str, System]


@dataclass(frozen=True, eq=False)
class GivenSystem:
    """This system's translations were made elsewhere."""

    name: str
    sentences: list[str]
    path: Path | None = None


@dataclass(frozen=True, eq=False)
class ModelSystem:
    """This system is a checkpoint or an ensemble, which is loaded only while it translates."""

    name: str
    path: Path
    tokenizer: Tokenizer

    def translates(self, languages: LanguagePair) -> bool:
        return bool(self.tokenizer.list_directions(*languages))

    def translate(
        self, test_sets: Sequence[EvaluationSet], config: TranslatorConfig
    ) -> Iterator[tuple[EvaluationSet, list[str]]]:
        """Yield each set in a direction of the model, with a line for each of its rows."""
        from mtdist.decoding.translator import Translator

        translator = Translator(self.path, **flatten(config))
        for test_set in (each for each in test_sets if self.translates(each.corpus.languages)):
            logger.info("translating %s with %s", test_set, self.name)
            sources = [source if reference else "" for _, source, reference in test_set.rows]
            with show_progress_bar("translating", len(sources)) as advance:
                pair = test_set.corpus.languages
                found = translator._translate_in_order(sources, pair, advance=advance)
                lines = [clean_sentence(best.text) for (best,) in found]
            yield test_set, lines
        del translator
        gc.collect()  # or a reference cycle could keep this model in memory beside the next one


def open_systems(systems: Systems, config: EvaluationConfig) -> list[GivenSystem | ModelSystem]:
    """Read the given translations, and the directions of each model."""
    if isinstance(systems, str | os.PathLike):
        systems = [systems]
    named = list(systems.items()) if isinstance(systems, Mapping) else [("", s) for s in systems]
    if not named:
        raise ConfigError("Name at least one model or file of translations.")
    return [
        _open_path(name or str(system), _PATH.validate_python(system), config)
        if isinstance(system, str | os.PathLike)
        else _open_list(name or f"system {number}", system)
        for number, (name, system) in enumerate(named, 1)
    ]


def _open_list(name: str, sentences: object) -> GivenSystem:
    if not isinstance(sentences, Sequence) or not all(isinstance(s, str) for s in sentences):
        raise TypeError(f"{name} should be a path, or a list that holds only strings")
    return GivenSystem(name, list(map(clean_sentence, sentences)))


def _open_path(name: str, path: Path, config: EvaluationConfig) -> GivenSystem | ModelSystem:
    if not _names_model(path):
        return GivenSystem(name, list(read_sentences(path, config.format.encoding)), path)
    from mtdist.decoding.models import read_model_tokenizer

    tokenizer = read_model_tokenizer(path, config.translator.dictionaries)
    return ModelSystem(name, path, tokenizer.with_prompt(config.translator.prompting))


def _names_model(path: Path) -> bool:
    """Say whether `path` is for `Translator` to load, or to refuse with its own explanation."""
    exists = os.path.exists(path)  # noqa: PTH110  (pathlib raises for a name that is too long)
    for part in [str(path)] if exists else filter(None, str(path).split(":")):
        with suppress(OSError):  # reading it as text explains the error
            file = _PATH.validate_python(part)
            # A look into a pipe would use up its first bytes.
            if file.is_dir() or is_hub_name(file) or (file.is_file() and is_checkpoint(file)):
                return True
    return False
