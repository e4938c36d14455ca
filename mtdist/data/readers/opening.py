"""This module opens the corpora that options name, with the reader that suits each."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from mtdist.config.sections.corpora import CorpusEntry, CorpusFormatConfig
from mtdist.data.readers.corpus import Row, TextCorpus
from mtdist.text.lines import clean_sentence, read_lines, read_sentences
from mtdist.text.tokenizer import LanguagePair


def open_corpus(
    entry: CorpusEntry, wanted: Sequence[LanguagePair], config: CorpusFormatConfig
) -> list[TextCorpus]:
    """Return a corpus for each of the `wanted` directions that the entry holds, and at least one.

    The entry's own `source` and `target` narrow or replace `wanted`.
    """
    if entry.source and entry.target:
        wanted = [LanguagePair(entry.source, entry.target)]
    return [_open(entry.path, pair, config) for pair in wanted]


def _open(path: Path, pair: LanguagePair, config: CorpusFormatConfig) -> TextCorpus:
    if path.suffix == ".jsonl":

        def read_json() -> Iterator[Row]:
            for number, line in enumerate(read_lines(path), 1):
                row = (row := json.loads(line)).get("translation", row)
                yield number, clean_sentence(row[pair.source]), clean_sentence(row[pair.target])

        return TextCorpus(path, path.stem, pair, (path,), "jsonl", read_json)
    source, target = (min(path.parent.glob(f"{path.name}.{code}*")) for code in pair)

    def read_aligned() -> Iterator[Row]:
        sides = (read_sentences(file, config.encoding) for file in (source, target))
        return ((n, s, t) for n, (s, t) in enumerate(zip(*sides, strict=True), 1))

    return TextCorpus(path, path.name, pair, (source, target), config.encoding, read_aligned)
