"""`mtdist validate`: training's validation, for a checkpoint."""

import logging

from mtdist.checkpoint.loading import load_checkpoint, stored_training_options
from mtdist.cluster.group import Group
from mtdist.cluster.worker_side import NextGeneration
from mtdist.config.train import DEFAULT_MAX_TOKENS
from mtdist.config.validate import ValidateConfig
from mtdist.data.batching import BatchLimits
from mtdist.data.data_bin import DataBin
from mtdist.model.device import DTYPES, pick_device
from mtdist.training.reporting import log_summary
from mtdist.training.validation import Validator

logger = logging.getLogger(__name__)


def validate(config: ValidateConfig) -> None:
    logger.info("loading model(s) from %s", config.path)
    data = DataBin(config.data_bin)
    corpora = [data.split(name) for name in config.valid_subset]
    checkpoint, precision = load_checkpoint(config.path, data.vocabularies), config.device.precision
    dtype = DTYPES["fp32" if precision == "auto" else precision]
    model = checkpoint.build_model().to(pick_device(config.device), dtype)
    if (smoothing := config.label_smoothing) is None:
        smoothing = stored_training_options(config.path).get("label_smoothing", 0.0)
    max_tokens = config.max_tokens or (None if config.batch_size else DEFAULT_MAX_TOKENS)
    limits = BatchLimits(max_tokens, config.batch_size, config.required_batch_size_multiple)
    while corpora:
        target = checkpoint.vocabularies.target
        validator = Validator(config.scoring, smoothing, target, limits, Group(), lambda: None)
        try:
            stats = validator.validate(model, corpora[0])
        except NextGeneration as request:  # with no other rank, this process can be that
            limits = limits.within(request.ended.memory_budgets["validation"])
            logger.warning("out of memory: going on with --max-tokens %s", limits.max_tokens)
        else:
            log_summary(corpora.pop(0).name, {}, stats, config.log.log_format)
