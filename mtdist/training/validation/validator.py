"""This module computes the loss, BLEU and chrF on a validation split.

The ranks share the work, and the result is the same for any number of ranks.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from mtdist.checkpoint.file import Score
from mtdist.cluster.worker.group import Group
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import find_non_defaults, flatten
from mtdist.config.sections.decoding import SearchConfig
from mtdist.config.sections.scoring import TranslationScoringConfig
from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.data.batching import BatchLimits, batch_pairs, count_padded_tokens, find_fitting_pairs
from mtdist.data.corpus import Indices, ParallelCorpus
from mtdist.decoding.beam_search import beam_search, compute_length_limit
from mtdist.errors import DataError
from mtdist.metrics.bleu_tokenizers import is_installed, require_installed
from mtdist.metrics.scorers import (
    UNKNOWN_IN_HYPOTHESIS,
    UNKNOWN_IN_REFERENCE,
    BleuScorer,
    ChrfScorer,
    choose_tokenizer,
    explain_incomparable_references,
)
from mtdist.model.protocol import TranslationModel
from mtdist.text.tokenizer import Tokenizer
from mtdist.training.out_of_memory import restart_if_out_of_memory
from mtdist.training.result import Scores
from mtdist.training.train_state import Stats, StepStats

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SCORING_OPTIONS = ("eval_bleu_remove_bpe", "eval_bleu_detok", "eval_tokenized_bleu")
_BATCH_STATS = ("wps", "wpb", "bsz")


class Criterion(NamedTuple):
    """These training options decide the value of the validation loss."""

    label_smoothing: float
    sentence_avg: bool


def map_over_ranks(
    group: Group, model: TranslationModel, work: Callable[[T], Any], batches: Sequence[T]
) -> list[Any]:
    """Share the batches between the ranks, with `model` in evaluation mode. All get all results."""
    model.eval()
    local_results = [work(batch) for batch in batches[group.rank :: group.world_size]]
    model.train()
    by_rank = group.all_gather_list(local_results)
    # Restore the batches' order, so that sums round the same for any number of ranks.
    return [by_rank[i % group.world_size][i // group.world_size] for i in range(len(batches))]


class Validator:
    """This class scores a model on validation splits of token ids."""

    def __init__(
        self,
        config: TranslationScoringConfig,
        criterion: Criterion,
        tokenizer: Tokenizer,
        limits: BatchLimits,
        group: Group,
        heartbeat: Callable[[], None],
    ) -> None:
        self._config, self._criterion, self._tokenizer = config, criterion, tokenizer
        self._limits, self._group, self._heartbeat = limits, group, heartbeat
        self._bleu_tokenizers: dict[str, str] = {}
        self._warned_about: set[str] = set()
        if config.eval_bleu:
            require_installed(config.tokenization.sacrebleu_tokenizer)
            options = TokenizerConfig(
                remove_bpe=config.eval_bleu_remove_bpe, tokenizer=config.eval_bleu_detok
            )
            self._tokenizer = tokenizer.with_options(options)

    def validate(self, model: TranslationModel, corpus: ParallelCorpus) -> Stats:
        """Return the split's losses, scores and sizes. Every rank must call this."""
        logger.info('begin validation on "%s" subset', corpus.name)
        started = time.perf_counter()
        pairs = find_fitting_pairs(corpus, model.max_source_positions, model.max_target_positions)
        if not len(pairs):
            raise DataError(f"Every pair in {corpus.location} is too long for the model.")
        if (too_long := len(corpus) - len(pairs)) and corpus.name not in self._warned_about:
            self._warned_about.add(corpus.name)
            logger.warning("%d %s pairs are too long for the model", too_long, corpus.name)
        totals, texts = self.evaluate_pairs(model, corpus, pairs)
        scores = self._score_translations(corpus, texts)
        speed = {"wps": totals.tokens / (time.perf_counter() - started)}
        return (
            totals.compute_losses(self._criterion.sentence_avg)
            | scores
            | speed
            | totals.compute_batch_sizes()
        )

    def validate_by_name(self, model: TranslationModel, corpus: ParallelCorpus) -> Scores:
        """Return the result of `validate` under the split's name."""
        return {corpus.name: self.validate(model, corpus)}

    def has_finite_loss(self, model: TranslationModel, corpus: ParallelCorpus) -> bool:
        """Return whether the model can compute the split. Every rank must call this."""
        pairs = find_fitting_pairs(corpus, model.max_source_positions, model.max_target_positions)
        evaluate = partial(self._evaluate, model, corpus, search=None)
        batches = batch_pairs(corpus, pairs, self._limits)
        results = map_over_ranks(self._group, model, evaluate, batches)
        return all(math.isfinite(loss) for (loss, *_), _ in results)

    def evaluate_pairs(
        self, model: TranslationModel, corpus: ParallelCorpus, pairs: Indices
    ) -> tuple[StepStats, list[list[str]]]:
        """Return the pairs' summed losses, and each hypothesis with its reference."""
        evaluate = partial(self._evaluate, model, corpus, search=self._config.search)
        batches = batch_pairs(corpus, pairs, self._limits)
        results = map_over_ranks(self._group, model, evaluate, batches)
        totals = sum((StepStats(*sums, batches=1) for sums, _ in results), StepStats())  # type: ignore[misc]
        return totals, [pair for _, texts in results for pair in texts]

    def dry_run(self, model: TranslationModel, corpus: ParallelCorpus) -> None:
        """Run out of memory now if this rank's part of a validation would. No state changes."""
        group, search = self._group, self._config.search
        pairs = find_fitting_pairs(corpus, model.max_source_positions, model.max_target_positions)
        local_batches = batch_pairs(corpus, pairs, self._limits)[group.rank :: group.world_size]
        if not local_batches:
            return
        widths = [int(corpus.source.lengths[batch].max()) for batch in local_batches]
        steps = [
            compute_length_limit(search, width, model.max_target_positions) for width in widths
        ]
        # Memory grows with the tokens, with the attention matrices, and with the KV cache.
        demands = [
            (size := count_padded_tokens(corpus, batch), size**2 / len(batch), len(batch) * length)
            for batch, length in zip(local_batches, steps, strict=True)
        ]
        *others, largest_cache = (
            demand.index(max(demand)) for demand in zip(*demands, strict=True)
        )
        was_training = model.training
        model.eval()
        for index in sorted({*others, largest_cache}):
            # A later model may not stop before the length limit, so this search must not either.
            # That is slow, and only the batch with the largest cache needs to go all the way.
            length = steps[index] if index == largest_cache else min(steps[index], 2)
            longest = replace(search, max_len_a=0, max_len_b=length, min_len=length)
            with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
                self._evaluate(model, corpus, local_batches[index], longest)
        model.train(was_training)

    def choose_bleu_tokenizer(self, corpus: ParallelCorpus) -> str | None:
        """Return the tokeniser of this split's BLEU. All ranks must ask at the same point."""
        config, decode = self._config, self._tokenizer.decode
        if config.eval_bleu and corpus.name not in self._bleu_tokenizers:
            chosen = config.tokenization.sacrebleu_tokenizer or choose_tokenizer(
                [decode(ids.tolist(), unknown=UNKNOWN_IN_REFERENCE) for ids in corpus.target],
                trusts_spaces=config.eval_tokenized_bleu,
                is_usable=lambda name: all(self._group.all_gather_list(is_installed(name))),
            )
            logger.info('BLEU on "%s" uses sacreBLEU\'s tok:%s', corpus.name, chosen)
            self._bleu_tokenizers[corpus.name] = chosen
        return self._bleu_tokenizers.get(corpus.name)

    @torch.inference_mode()
    def _evaluate(
        self,
        model: TranslationModel,
        corpus: ParallelCorpus,
        pairs: Indices,
        search: SearchConfig | None,
    ) -> tuple[list[float], list[list[str]]]:
        """Return a batch's sums for `StepStats`, and each hypothesis with its reference."""
        sources, targets = corpus.take(pairs)
        with restart_if_out_of_memory("validation", corpus, pairs):
            batch = model.make_batch(sources, targets, model.device)
            losses = torch.stack(model(batch, self._criterion.label_smoothing)).tolist()
            found = beam_search(model, sources, search) if search and self._config.eval_bleu else []
        texts = [
            [
                self._tokenizer.decode(best.tokens, unknown=UNKNOWN_IN_HYPOTHESIS),
                self._tokenizer.decode(target.tolist(), unknown=UNKNOWN_IN_REFERENCE),
            ]
            for (best, *_), target in zip(found, targets, strict=False)
        ]
        self._heartbeat()
        return [*losses, sum(map(len, targets)), len(pairs)], texts

    def _score_translations(self, corpus: ParallelCorpus, texts: list[list[str]]) -> Stats:
        if not (bleu_tokenizer := self.choose_bleu_tokenizer(corpus)):
            return {}
        hypotheses, references = zip(*texts, strict=True)
        if self._config.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", hypotheses[0])
            logger.info("example reference: %s", references[0])
        caveat = explain_incomparable_references(references, "--eval-bleu-remove-bpe")
        if caveat and caveat not in self._warned_about:
            self._warned_about.add(caveat)
            logger.warning(caveat)
        chrf = ChrfScorer().score(hypotheses, references)
        if bleu_tokenizer == "char":  # by characters, the two marks for <unk> would nearly match
            hypotheses = tuple(line.replace(UNKNOWN_IN_HYPOTHESIS, "\ufffe") for line in hypotheses)
            references = tuple(line.replace(UNKNOWN_IN_REFERENCE, "\uffff") for line in references)
        bleu = BleuScorer(tokenizer=bleu_tokenizer).score(hypotheses, references)
        return {"bleu": bleu.score, "chrf": chrf.score}


def select_scores(by_name: Scores) -> Scores:
    """Return the statistics that describe the model, of each set on which all are finite."""
    return {
        name: {metric: value for metric, value in stats.items() if metric not in _BATCH_STATS}
        for name, stats in by_name.items()
        if all(map(math.isfinite, stats.values()))
    }


def make_score(
    value: float,
    corpus: ParallelCorpus,
    config: TrainConfig,
    resets: int,
    bleu_tokenizer: str | None,
) -> Score:
    """Wrap a value of --best-checkpoint-metric with the data and settings that produced it.

    Only scores with the same data and settings are compared. Checkpoints store the description,
    so its wording must not change.
    """
    validation, settings = config.validation, {}
    if validation.selects_by_translations:
        search = validation.scoring.search
        settings = {name: flatten(search)[name] for name in find_non_defaults(search)}
        settings |= {name: getattr(validation.scoring, name) for name in _SCORING_OPTIONS}
        settings |= flatten(validation.splitting)
        if validation.best_checkpoint_metric == "bleu":
            settings["tokenizer"] = bleu_tokenizer
    elif validation.best_checkpoint_metric == "loss":
        settings = {name: getattr(config.optimization, name) for name in Criterion._fields}
    listed = (f"{name} {given}" for name, given in (settings | {"resets": resets}).items() if given)
    key = ", ".join([corpus.fingerprint, *listed])
    return Score(validation.best_checkpoint_metric, value, validation.higher_is_better, key)
