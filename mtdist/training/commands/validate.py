"""This module implements `mtdist validate`, which runs training's validation on a checkpoint."""

import logging
from dataclasses import replace

from mtdist.cluster.worker.group import Group
from mtdist.cluster.worker.supervisor_link import RestartRequested
from mtdist.config.commands.validate import ValidateConfig
from mtdist.config.sections.data import TRAINING_TOKENS
from mtdist.data.batching import BatchLimits
from mtdist.data.tagging import tag_sources
from mtdist.interop.loading import load_training_options, load_with_data
from mtdist.model.device import DTYPES, pick_device
from mtdist.training.reports.reporter import log_summary
from mtdist.training.validation.validator import Criterion, Validator

logger = logging.getLogger(__name__)


def validate(config: ValidateConfig) -> None:
    """Validate the checkpoint on each split, and log the results."""
    logger.info("loading model(s) from %s", config.path)
    data_bin = config.data_bin
    checkpoint, data = load_with_data(
        config.path, data_bin.data, data_bin.source_lang, data_bin.target_lang
    )
    assert data
    (direction,) = data.tokenizer.language_pairs
    corpora = [
        replace(corpus, source=tag_sources(corpus.source, checkpoint.tokenizer, direction))
        for corpus in map(data.open_split, config.valid_subset)
    ]
    tokenizer = checkpoint.tokenizer.with_languages([direction])
    dtype = DTYPES[config.device.inference_precision]
    model = checkpoint.build_model().to(pick_device(config.device), dtype)
    training_options = load_training_options(config.path)
    smoothing = (
        training_options.get("label_smoothing", 0.0)
        if config.label_smoothing is None
        else config.label_smoothing
    )
    criterion = Criterion(smoothing, training_options.get("sentence_avg", False))
    limits = BatchLimits.from_flags(
        config.max_tokens, config.batch_size, config.required_batch_size_multiple, TRAINING_TOKENS
    )
    while corpora:
        validator = Validator(config.scoring, criterion, tokenizer, limits, Group(), lambda: None)
        try:
            stats = validator.validate(model, corpora[0])
        except RestartRequested as request:  # with no other ranks, no restart is needed
            limits = limits.with_token_limit(request.ended.memory_budgets["validation"])
            logger.warning("out of memory: going on with --max-tokens %s", limits.max_tokens)
        else:
            log_summary(corpora.pop(0).name, {}, stats, config.log.log_format)
