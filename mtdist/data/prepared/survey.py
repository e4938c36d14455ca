"""This module reads and cleans the training text, and sums it up for the choices."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from mtdist.config.sections.corpora import CorporaConfig
from mtdist.data.cache import Cache
from mtdist.data.cleaning.alignment import require_aligned
from mtdist.data.cleaning.profile import Profile
from mtdist.data.cleaning.spool import Mask, SpooledCorpus, spool_corpus
from mtdist.data.cleaning.verdicts import Verdict, Verdicts, judge_pairs
from mtdist.data.readers.corpus import Row, TextCorpus
from mtdist.errors import DataError
from mtdist.files import hash_file
from mtdist.text.raw.sentences import consists_of_paragraphs

_SURVEY_FILE = "survey.json"
_SAMPLE_PAIRS = 20_000
_ALPHABET_COVERAGE = 0.9999
_MIN_SPACE_SHARE = 0.06  # Thai has spaces between sentences, which stay below this


class CleanedCorpus(NamedTuple):
    """This tuple holds a corpus's pairs, and the verdict on each."""

    pairs: SpooledCorpus
    verdicts: Verdicts

    @property
    def kept(self) -> Mask:
        return np.equal(self.verdicts, Verdict.KEPT)


@dataclass(frozen=True)
class CorpusSurvey:
    """A corpus's survey counts its pairs, and shows what its languages look like."""

    kept: int
    left_out: dict[str, int]
    """The number of other pairs, by the description of their verdict."""
    profile: Profile


@dataclass(frozen=True)
class Survey:
    """A survey holds what is known about the training text before it is tokenized."""

    corpora: list[CorpusSurvey]
    characters: int
    alphabet: int
    has_spaces: bool
    has_paragraphs: bool
    digest: str
    """A hash of the pairs, whatever their format and direction. It is the secret of the nodes."""


class TrainingText:
    """This class stands for the training corpora. It reads them only if the cache lacks something.

    `scratch` holds the copy that it then makes.
    """

    def __init__(
        self, corpora: Sequence[TextCorpus], config: CorporaConfig, cache: Cache, scratch: ExitStack
    ) -> None:
        self.corpora, self.cache, self._config, self._scratch = corpora, cache, config, scratch
        self.key = self._compute_key()
        """Everything that decides the cleaned pairs."""
        self._folder = cache.get("survey", self.key, self._write_survey)
        self.survey = TypeAdapter(Survey).validate_json((self._folder / _SURVEY_FILE).read_bytes())

    def locate_left_out(self, index: int) -> Path:
        """Return the file that lists the pairs which were left out of one corpus."""
        return self._folder / _name_left_out_file(index)

    @cached_property
    def cleaned(self) -> list[CleanedCorpus]:
        folder = self._scratch.enter_context(self.cache.make_scratch_folder())
        spooled = [spool_corpus(c, folder / str(n)) for n, c in enumerate(self.corpora)]
        if self._compute_key() != self.key:
            raise DataError("The training text changed while it was read. Run the command again.")
        if not self._config.no_alignment_check:
            for corpus in spooled:
                require_aligned(corpus, spooled)
        verdicts = judge_pairs(spooled, keeps_all=self._config.no_cleaning)
        return list(map(CleanedCorpus, spooled, verdicts))

    def _compute_key(self) -> list[object]:
        config, files = self._config, {file for corpus in self.corpora for file in corpus.files}
        try:
            hashes = {file: hash_file(file) for file in files}
        except OSError as error:
            raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
        contents = [(c.languages, c.settings, [hashes[f] for f in c.files]) for c in self.corpora]
        return [contents, config.no_cleaning, config.no_alignment_check]

    def _write_survey(self, folder: Path) -> None:
        counted, samples, characters, digests = [], [], 0, set()
        for index, corpus in enumerate(self.cleaned):
            counted.append(_count_verdicts(corpus))
            with (folder / _name_left_out_file(index)).open("w", encoding="utf-8") as file:
                file.writelines(_list_left_out(corpus))
            samples.append(
                corpus.pairs.sample_rows(corpus.kept, _SAMPLE_PAIRS // len(self.corpora))
            )
            for side in (corpus.pairs.source, corpus.pairs.target):
                characters += int(side.lengths[corpus.kept].sum(dtype=np.int64))
                digests.add(hashlib.sha256(side.hashes[side.lengths > 0].data).digest())
        survey = Survey(
            corpora=counted,
            characters=characters,
            alphabet=_measure_alphabet([row for sample in samples for row in sample]),
            has_spaces=all(map(_has_spaces_in_targets, samples)),
            has_paragraphs=all(
                consists_of_paragraphs([source for _, source, _ in sample], corpus.languages.source)
                for sample, corpus in zip(samples, self.corpora, strict=True)
            ),
            digest=hashlib.sha256(b"".join(sorted(digests))).hexdigest(),
        )
        (folder / _SURVEY_FILE).write_bytes(TypeAdapter(Survey).dump_json(survey))


def _count_verdicts(corpus: CleanedCorpus) -> CorpusSurvey:
    """Count a corpus's pairs by verdict, and refuse a corpus that has none left."""
    kept, *others = np.bincount(corpus.verdicts, minlength=len(Verdict)).tolist()
    left_out = {Verdict(n).description: count for n, count in enumerate(others, 1) if count}
    if not kept:
        origin, causes = corpus.pairs.origin, ", ".join(f"{c}: {n:,}" for c, n in left_out.items())
        raise DataError(
            f"{origin.path} has no {origin.languages} pair to train on"
            + (f" ({causes}). --no-cleaning keeps all that have both sides." if causes else ".")
        )
    return CorpusSurvey(kept, left_out, corpus.pairs.profile)


def _list_left_out(corpus: CleanedCorpus) -> Iterator[str]:
    left_out = ~corpus.kept
    rows = corpus.pairs.read_rows(left_out)
    for (number, source, target), verdict in zip(rows, corpus.verdicts[left_out], strict=True):
        cause = Verdict(verdict).description
        record = {"row": number, "cause": cause, "source": source, "target": target}
        yield json.dumps(record, ensure_ascii=False) + "\n"


def _name_left_out_file(index: int) -> str:
    return f"left_out{index or ''}.jsonl"


def _measure_alphabet(rows: Sequence[Row]) -> int:
    counts = Counter("".join(source + target for _, source, target in rows))
    needed = _ALPHABET_COVERAGE * counts.total()
    return 1 + sum(total < needed for total in accumulate(n for _, n in counts.most_common()))


def _has_spaces_in_targets(rows: Sequence[Row]) -> bool:
    text = "".join(target for _, _, target in rows)
    return text.count(" ") >= _MIN_SPACE_SHARE * len(text)
