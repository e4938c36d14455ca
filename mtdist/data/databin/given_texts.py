"""This module finds the text that --trainpref, --validpref and --testpref name."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from mtdist.config.commands.preprocess import PreprocessConfig
from mtdist.config.sections.corpora import CorpusEntry
from mtdist.data.readers.aligned import explain_missing_text, find_text, is_one_side
from mtdist.data.readers.opening import open_corpus
from mtdist.errors import ConfigError
from mtdist.text.lines import read_blocks, read_sentences


class GivenText(NamedTuple):
    """This tuple locates the sentences of one language."""

    path: Path
    """The user's file, which messages name."""
    lines: Path
    """A file with a line for each sentence. It is `path` itself, unless that is a table."""
    encoding: str

    def read_blocks(self, activity: str) -> Iterator[str]:
        return read_blocks(self.lines, self.encoding, activity)

    def read_sentences(self, activity: str) -> Iterator[str]:
        return read_sentences(self.lines, self.encoding, activity)


class GivenTexts:
    """This class reads each table once, into files that lie in `staging` until `scratch` closes."""

    def __init__(self, config: PreprocessConfig, staging: Path, scratch: ExitStack) -> None:
        self._config, self._staging, self._scratch = config, staging, scratch
        self._tables: dict[Path, list[GivenText]] = {}

    def find(self, prefix: Path, side: int) -> GivenText:
        """Return one side of the corpus that a prefix or a file's name stands for."""
        languages = self._config.languages
        if path := find_text(prefix, languages[side]):
            return GivenText(path, path, self._config.encoding)
        is_prefix = any(find_text(prefix, code) for code in languages if code)
        if is_prefix or is_one_side(prefix, languages) or not (all(languages) or prefix.exists()):
            raise explain_missing_text(prefix, languages[side], languages)
        if prefix not in self._tables:
            self._tables[prefix] = self._split_table(prefix)
        return self._tables[prefix][side]

    def _split_table(self, path: Path) -> list[GivenText]:
        source, target = self._config.languages
        if not (source and target):
            raise ConfigError(
                f"To read {path} as a table, give both -s and -t. To read it as plain text, give "
                "neither."
            )
        entry = CorpusEntry(path=path, source=source, target=target)
        (corpus,) = open_corpus(entry, [], self._config)
        folder = Path(self._scratch.enter_context(tempfile.TemporaryDirectory(dir=self._staging)))
        files = [folder / f"{corpus.name}.{side}" for side in ("source", "target")]
        with (
            files[0].open("w", encoding="utf-8") as left,
            files[1].open("w", encoding="utf-8") as right,
        ):
            for _, source, target in corpus.read_rows():
                left.write(f"{source}\n")
                right.write(f"{target}\n")
        return [GivenText(path, file, "utf-8") for file in files]
