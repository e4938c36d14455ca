"""This module scores a model on validation and test sets of raw text.

Each language pair is scored apart, and a set's score is the mean over its pairs. A score such as
`bleu` covers the lines that training has not seen. If there are others, `all_bleu` covers all.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mtdist.cluster.worker.group import Group
from mtdist.config.sections.validation import ValidationConfig
from mtdist.data.batching import BatchLimits, find_fitting_pairs
from mtdist.data.corpus import Indices, ParallelCorpus
from mtdist.logs import escape_controls
from mtdist.metrics.bleu_tokenizers import is_installed, require_installed
from mtdist.metrics.error_rates import compute_error_rates
from mtdist.metrics.scorers import BleuScorer, ChrfScorer, choose_tokenizer
from mtdist.model.protocol import TranslationModel
from mtdist.text.tokenizer import LanguagePair, Tokenizer
from mtdist.training.result import ALL_LINES, Scores
from mtdist.training.train_state import Stats, StepStats
from mtdist.training.validation.text_search import TextSearch
from mtdist.training.validation.validator import Criterion, Validator

logger = logging.getLogger(__name__)

# A real search is slower than the dry run's, because its batches thin out and it is scored.
_SEARCH_OVERHEAD = 2


class Direction(NamedTuple):
    """This tuple holds the lines of one language pair in a set."""

    name: str
    """The name under which its scores are logged."""
    languages: LanguagePair
    lines: Indices
    """The indices of its lines in the set."""
    sources: Sequence[str]
    references: Sequence[str]


def list_directions(corpus: ParallelCorpus) -> Iterator[Direction]:
    """Yield each language pair of a validation or test set."""
    assert corpus.text
    end, (sources, references, _) = 0, corpus.text
    for part in corpus.parts:
        start, end = end, end + part.size
        name = f"{corpus.name}/{part.languages}" if len(corpus.parts) > 1 else corpus.name
        lines = np.arange(start, end)
        yield Direction(name, part.languages, lines, sources[start:end], references[start:end])


class TextValidator:
    """This class does for a run from text what `Validator` does for a data-bin."""

    def __init__(
        self,
        config: ValidationConfig,
        criterion: Criterion,
        tokenizer: Tokenizer,
        limits: BatchLimits,
        group: Group,
        heartbeat: Callable[[], None],
    ) -> None:
        scoring, splits = config.scoring, not config.splitting.no_sentence_split
        require_installed(scoring.tokenization.sacrebleu_tokenizer)
        self._config, self._criterion = scoring, criterion
        self._group, self._heartbeat = group, heartbeat
        losses_only = replace(scoring, eval_bleu=False)
        self._losses = Validator(losses_only, criterion, tokenizer, limits, group, heartbeat)
        self._bleu_tokenizers: dict[str, str] = {}
        self.search = TextSearch(scoring.search, splits, tokenizer, limits, group, heartbeat)
        self.search_seconds = 0.0
        """The time that a validation will spend on translating, as the dry runs suggest."""

    def validate_by_name(self, model: TranslationModel, corpus: ParallelCorpus) -> Scores:
        """Return the scores of a validation set and of its pairs. Every rank must call this."""
        logger.info('begin validation on "%s" subset', corpus.name)
        return self.score(model, corpus, self.search if self._config.eval_bleu else None)

    def has_finite_loss(self, model: TranslationModel, corpus: ParallelCorpus) -> bool:
        """Return whether the model can compute the set. Every rank must call this."""
        return self._losses.has_finite_loss(model, corpus)

    def score(
        self, model: TranslationModel, corpus: ParallelCorpus, search: TextSearch | None
    ) -> Scores:
        """Return the losses, and with a `search` the other scores. Every rank must call this."""
        assert corpus.text
        fitting = find_fitting_pairs(corpus, model.max_source_positions, model.max_target_positions)
        is_seen, by_name = corpus.text.is_seen, {}
        for direction in list_directions(corpus):
            unseen, lines = ~is_seen[direction.lines], direction.lines
            new, old = (
                self._losses.evaluate_pairs(model, corpus, np.intersect1d(chosen, fitting))[0]
                for chosen in (lines[unseen], lines[~unseen])
            )
            hypotheses = self._translate(model, direction, search) if search else []
            stats = self._measure(direction, hypotheses, np.flatnonzero(unseen), new)
            if is_seen.any():
                whole = self._measure(direction, hypotheses, np.arange(len(lines)), new + old)
                stats |= {ALL_LINES + metric: value for metric, value in whole.items()}
            by_name[direction.name] = stats
        mean = _average(list(by_name.values()))
        for name, value in list(mean.items()):  # a set without unseen lines has only the others
            mean.setdefault(name.removeprefix(ALL_LINES), value)
        return {corpus.name: mean} | (by_name if len(by_name) > 1 else {})

    def dry_run(self, model: TranslationModel, corpus: ParallelCorpus) -> None:
        """Run out of memory now if validating this set would, and add to `search_seconds`."""
        self._losses.dry_run(model, corpus)
        if self._config.eval_bleu:
            texts = [(each.sources, each.languages) for each in list_directions(corpus)]
            seconds = self.search.dry_run(model, texts) * int(corpus.target.lengths.sum())
            self.search_seconds += _SEARCH_OVERHEAD * seconds / self._group.world_size

    def choose_bleu_tokenizer(self, corpus: ParallelCorpus) -> str | None:
        """Return the tokenizers of this set's BLEU. All ranks must ask at the same point."""
        if not self._config.eval_bleu:
            return None
        return "+".join(map(self._choose_tokenizer, list_directions(corpus)))

    def _choose_tokenizer(self, direction: Direction) -> str:
        if direction.name not in self._bleu_tokenizers:
            chosen = self._config.tokenization.sacrebleu_tokenizer or choose_tokenizer(
                direction.references,
                trusts_spaces=self._config.eval_tokenized_bleu,
                is_usable=lambda name: all(self._group.all_gather_list(is_installed(name))),
            )
            logger.info('BLEU on "%s" uses sacreBLEU\'s tok:%s', direction.name, chosen)
            self._bleu_tokenizers[direction.name] = chosen
        return self._bleu_tokenizers[direction.name]

    def _translate(
        self, model: TranslationModel, direction: Direction, search: TextSearch
    ) -> list[str]:
        hypotheses = search.translate(model, direction.sources, direction.languages)
        if self._config.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", escape_controls(hypotheses[0]))
            logger.info("example reference: %s", escape_controls(direction.references[0]))
        return hypotheses

    def _measure(
        self, direction: Direction, hypotheses: Sequence[str], chosen: Indices, losses: StepStats
    ) -> Stats:
        """Return the scores of the `chosen` lines of a direction, as far as there are any."""
        stats = losses.compute_losses(self._criterion.sentence_avg) if losses.tokens else {}
        if hypotheses and len(chosen):
            sides = [[side[i] for i in chosen] for side in (hypotheses, direction.references)]
            bleu = BleuScorer(tokenizer=self._choose_tokenizer(direction))
            stats |= {"bleu": bleu.score(*sides).score, "chrf": ChrfScorer().score(*sides).score}
            if direction.languages.is_speech:
                stats |= compute_error_rates(*sides)
            self._heartbeat()
        return stats | {"lines": len(chosen)}


def _average(by_direction: Sequence[Stats]) -> Stats:
    """Return the mean of each score over the directions that have it, and the sum of the lines."""
    names = dict.fromkeys(n for stats in sorted(by_direction, key=len, reverse=True) for n in stats)
    return {
        name: (sum if name.endswith("lines") else fmean)(s[name] for s in by_direction if name in s)
        for name in names
    }
