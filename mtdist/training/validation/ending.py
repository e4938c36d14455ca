"""This module finds the best checkpoint of a finished run, and tests it if the run had text."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mtdist.checkpoint.file import Score, read_checkpoint, read_summary, read_train_state_values
from mtdist.checkpoint.folder import SaveFolder
from mtdist.checkpoint.names import BEST, LAST
from mtdist.config.commands.train import TrainConfig
from mtdist.config.sections.decoding import SearchConfig
from mtdist.data.corpus import ParallelCorpus
from mtdist.errors import DataError
from mtdist.model.protocol import TranslationModel
from mtdist.training.reports import closing
from mtdist.training.result import Scores, TrainResult
from mtdist.training.saving.sync import Heartbeat, broadcast_checkpoint
from mtdist.training.trainer import Trainer
from mtdist.training.validation.text_search import TextSearch
from mtdist.training.validation.text_validator import TextValidator, list_directions

logger = logging.getLogger(__name__)

_SAMPLES = 3


class _Best(NamedTuple):
    """This tuple describes the best weights of a run, as one node has them."""

    path: Path | None
    scores: Scores
    num_updates: int | None
    """The update after which the weights were reached, if that is known."""


def conclude_run(trainer: Trainer, heartbeat: Heartbeat) -> TrainResult:
    """Return this node's result, and close the log of a run from text. Every rank calls this."""
    best, validator = _find_best(trainer), trainer.validator
    if not isinstance(validator, TextValidator):
        return TrainResult(best.path, best.scores)
    config, data = trainer.config, trainer.data
    search = replace(validator.search, config=_choose_search(config))
    model, num_updates = _load_model(trainer, best, heartbeat)
    tests: Scores = {}
    for corpus in data.test:
        logger.info('begin testing on "%s"', corpus.name)
        tests |= validator.score(model, corpus, search)
    samples = _translate_samples(model, [*data.valid, *data.test][:1], search)

    for name, stats in tests.items():
        trainer.reporter.record("test", {"split": name, "num_updates": num_updates, **stats})
    if best.scores:
        closing.log_best_score(config, data.valid[0], best.scores, best.num_updates)
        closing.log_scores("validation", best.scores, validator.search.config)
        closing.log_gains(config, trainer.state.train_state.initial_scores, best.scores)
    is_best = num_updates == best.num_updates
    heading = "test" if is_best else f"test of the weights after update {num_updates:,}"
    closing.log_scores(heading, tests, search.config)
    closing.log_samples(samples)
    closing.log_next_commands(data, best.path, search.config)
    return TrainResult(best.path, best.scores | (tests if is_best else {}))


def _find_best(trainer: Trainer) -> _Best:
    """Find the best checkpoint that this node holds, or else the last."""
    saving, train_state = trainer.config.checkpoints, trainer.state.train_state
    folder, valid, best = SaveFolder(saving.save_dir), trainer.data.valid, train_state.best

    def name_score(score: Score) -> Scores:  # some checkpoints store nothing but this one
        return {valid[0].name: {score.metric: score.value}}

    path = folder.get_path(LAST)
    is_saved = path.exists() and not saving.no_save
    last = _Best(path if is_saved else None, {}, train_state.num_updates)
    if not (best and valid):
        return last
    if saving.no_save:
        return _Best(None, best.scores or name_score(best.score), best.num_updates)
    if best.from_fairseq and (foreign := folder.find_foreign_file(BEST)):
        return _Best(foreign, name_score(best.score), None)
    # The file speaks for itself: after a restart or a failed save, it may not be `best`.
    with suppress(DataError):
        summary = read_summary(path := folder.get_path(BEST))
        if summary.score and summary.score.is_comparable(best.score):
            scores = read_train_state_values(path).get("latest_scores")
            return _Best(path, scores or name_score(summary.score), summary.num_updates)
    return last


def _load_model(
    trainer: Trainer, best: _Best, heartbeat: Heartbeat
) -> tuple[TranslationModel, int]:
    """Return on every rank the best weights of rank 0, or else the last, and their update."""
    group, state, checkpoint = trainer.connection.group, trainer.state, None
    if group.rank == 0 and best.path:
        try:
            checkpoint = read_checkpoint(best.path)
        except DataError as error:
            logger.warning("%s", error)
    if checkpoint := broadcast_checkpoint(checkpoint, group, heartbeat):
        device, dtype = state.parameters.device, torch.float32  # as translate
        if checkpoint.pretrained:  # which may fit only alone, and in the precision of its training
            dtype = state.parameters.dtype
            state.release_memory()
        model = checkpoint.build_model().to(device, dtype)
        return model, group.all_gather_list(best.num_updates)[0]
    state.swap_average()
    return state.gather_model(), state.train_state.num_updates


def _choose_search(config: TrainConfig) -> SearchConfig:
    """Return the search that the user set for validation, or else that of `mtdist translate`."""
    is_chosen = "eval_bleu_args" in (config.preparation.choices or {})
    return SearchConfig() if is_chosen else config.validation.scoring.search


def _translate_samples(
    model: TranslationModel, corpora: list[ParallelCorpus], search: TextSearch
) -> list[closing.Sample]:
    """Translate a few lines of middling length, and prefer those that training has not seen."""
    samples = []
    for corpus in corpora:
        assert corpus.text
        directions = list(list_directions(corpus))[:_SAMPLES]
        for _, languages, lines, sources, references in directions:
            lengths = corpus.source.lengths[lines]
            order = np.lexsort((abs(lengths - np.median(lengths)), corpus.text.is_seen[lines]))
            chosen = list({sources[i]: references[i] for i in order}.items())
            chosen = chosen[: max(1, _SAMPLES // len(directions))]
            found = search.translate(model, [source for source, _ in chosen], languages)
            samples += [
                closing.Sample(languages, source, translation, reference)
                for (source, reference), translation in zip(chosen, found, strict=True)
            ]
    return samples
