"""This module builds the trainer of one attempt, from a new model or from a checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from mtdist.checkpoint.folder import SaveFolder
from mtdist.cluster.net.messages import Resumed
from mtdist.cluster.worker.backend import Connection
from mtdist.cluster.worker.supervisor_link import RestartRequested, SupervisorLink
from mtdist.config.commands.train import TrainConfig
from mtdist.data.batching import BatchLimits
from mtdist.errors import MtdistError
from mtdist.model.device import describe_device
from mtdist.training.data import TrainingData
from mtdist.training.load_balance import MicroBatchAssigner
from mtdist.training.loss_scaler import LossScaler
from mtdist.training.model_state import ModelState
from mtdist.training.optim.warmup import choose_default_warmup, log_default_warmup
from mtdist.training.parallel.timing import RankTimings
from mtdist.training.precision import agree_on_precision
from mtdist.training.reports.dashboards import Dashboards
from mtdist.training.reports.monitor import Monitor
from mtdist.training.reports.reporter import Reporter
from mtdist.training.saving.run_files import RunFiles
from mtdist.training.saving.saver import Saver, SaveRequest
from mtdist.training.saving.starting import find_starting_point
from mtdist.training.saving.sync import open_save_folder
from mtdist.training.step import TrainingStep
from mtdist.training.train_state import TrainState
from mtdist.training.trainer import Trainer
from mtdist.training.validation.text_validator import TextValidator
from mtdist.training.validation.validator import Criterion, Validator, make_score

logger = logging.getLogger(__name__)

_FP32_BYTES = 4


@contextmanager
def build_trainer(
    data: TrainingData, device: torch.device, connection: Connection, supervisor: SupervisorLink
) -> Iterator[Trainer]:
    """Yield a trainer that is ready to train, and close its outputs after the block."""
    # Load the model and the state of the run.
    group, saving = connection.group, data.config.checkpoints
    folder = open_save_folder(saving.save_dir, group, no_save=saving.no_save)
    start = find_starting_point(data, folder, group, supervisor)
    config = data.config = replace(data.config, model=start.model)
    precision = agree_on_precision(config, start, device, group)
    hardware = f"{describe_device(device)} in {precision}"
    logger.info("training on %s", hardware)
    data.log_vocabularies_and_validation()
    is_restored, is_resumed = start.is_restored, start.is_resumed
    state = ModelState(config, start, device, precision, group)
    del start  # which frees its copy of every tensor
    if is_resumed:
        supervisor.send(Resumed())

    # Fit that state to this attempt's options.
    train_state, optimization = state.train_state, config.optimization
    _update_batch_plan(train_state, data)
    if not (is_resumed or train_state.num_updates):
        train_state.default_warmup = choose_default_warmup(data, train_state)
    log_default_warmup(optimization, train_state)
    logger.info(f"num. model params: {state.parameters.size:,}")
    validator = _build_validator(state, data, connection, supervisor)
    _drop_incomparable_best_score(train_state, data, validator)

    # Build the trainer's other parts.
    step = _build_step(state, data, connection, supervisor)
    files = _open_run_files(folder, config, state, is_resumed) if folder.is_writer else None
    saver = Saver(folder, files, saving, group, supervisor)
    dashboards = Dashboards(config, state.run_id, is_enabled=group.rank == 0)
    reporter = Reporter(config, train_state, files, dashboards)
    monitor = Monitor(optimization, train_state, step.timings, connection, hardware, supervisor)
    scaler = LossScaler(
        optimization, precision, config.count_micro_batches_per_update(1), train_state
    )
    trainer = Trainer(
        config, data, connection, state, step, scaler, validator, saver, reporter, monitor
    )

    facts = {"run_id": state.run_id, "num_updates": train_state.num_updates, "precision": precision}
    reporter.record("start", facts | connection.facts)
    if is_restored and not saving.no_save:  # so that a restart does not need the restored file
        saver.save(state, SaveRequest(train_state.epoch))

    # After a failed collective or a bug, nothing may delay the report to the supervisor.
    try:
        yield trainer
    except (MtdistError, RestartRequested):
        saver.finish()
        dashboards.close()
        raise
    dashboards.close()


def _update_batch_plan(train_state: TrainState, data: TrainingData) -> None:
    """Adopt the plan that the options give, but let an epoch that has begun keep its own."""
    old, new, model = train_state.plan, data.plan(train_state.epoch), data.config.model
    is_too_long = (
        old.max_source_length > model.max_source_positions
        or old.max_target_length > model.max_target_positions
    )
    if not train_state.next_micro_batch:
        train_state.plan = new
    elif old.corpus_fingerprint != new.corpus_fingerprint or is_too_long:
        logger.warning("this epoch's batches no longer fit, so a new epoch begins")
        train_state.begin_next_epoch(data.plan(train_state.epoch + 1))
    elif old != new:
        logger.warning("this epoch goes on with the batches that it began with")


def _drop_incomparable_best_score(
    train_state: TrainState, data: TrainingData, validator: Validator | TextValidator
) -> None:
    """Forget the best score if it was measured on other data or with other settings."""
    if not (train_state.best and data.valid):
        return
    old, corpus = train_state.best.score, data.valid[0]
    bleu_tokenizer = validator.choose_bleu_tokenizer(corpus)
    new = make_score(0, corpus, data.config, train_state.score_resets, bleu_tokenizer)
    if not old.is_comparable(new):
        logger.warning(
            f"the best score and the patience start again: {old.metric} on {old.comparison_key} "
            f"cannot be compared with {new.metric} on {new.comparison_key}"
        )
        train_state.best = train_state.best_bleu = None


def _build_step(
    state: ModelState, data: TrainingData, connection: Connection, supervisor: SupervisorLink
) -> TrainingStep:
    config, group, is_sharded = data.config, connection.group, state.parameters.is_sharded
    limits = data.limits.with_token_limit(connection.memory_budgets.get("training"))
    assigner = MicroBatchAssigner(group, limits, needs_equal_passes=is_sharded)
    may_suggest_balance = not (config.link.balance or is_sharded)
    timings = RankTimings(group.world_size, may_suggest_balance=may_suggest_balance)
    return TrainingStep(state, assigner, timings, config, group, supervisor)


def _build_validator(
    state: ModelState, data: TrainingData, connection: Connection, supervisor: SupervisorLink
) -> Validator | TextValidator:
    validation, optimization = data.config.validation, data.config.optimization
    limits = BatchLimits(
        validation.max_tokens_valid or data.limits.max_tokens,
        validation.batch_size_valid or data.limits.max_sentences,
        data.limits.multiple,
    )
    shared = (
        Criterion(optimization.label_smoothing, optimization.sentence_avg),
        state.tokenizer,
        limits.with_token_limit(connection.memory_budgets.get("validation")),
        connection.group,
        supervisor.heartbeat,
    )
    if data.config.is_from_text:
        return TextValidator(validation, *shared)
    return Validator(validation.scoring, *shared)


def _open_run_files(
    folder: SaveFolder, config: TrainConfig, state: ModelState, is_resumed: bool
) -> RunFiles:
    """Open the config and the records, after checking that a new run has room to save twice."""
    folder.recreate_if_deleted()
    if not (config.checkpoints.no_save or is_resumed):
        # A checkpoint holds every weight, and two or three more values for each trainable one.
        extra = 2 + bool(state.average)
        num_values = state.parameters.size + extra * state.parameters.trainable_size
        folder.require_free_space(2 * _FP32_BYTES * num_values)
    return RunFiles(folder, config)
