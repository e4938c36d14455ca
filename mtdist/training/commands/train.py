"""This module runs `mtdist train`: it checks the options and the data, and launches the job."""

import importlib.util
import logging
import sys
from contextlib import nullcontext
from dataclasses import replace

from mtdist.checkpoint.locks import lock_save_dir
from mtdist.checkpoint.names import has_any_checkpoint, has_last_checkpoint
from mtdist.cluster.job import Job, TextInputs
from mtdist.cluster.launcher import launch
from mtdist.cluster.net.handshake import read_user_token
from mtdist.cluster.placement import Placement, count_gpus, place_ranks
from mtdist.config.commands.train import TrainConfig
from mtdist.config.sections.logging import LogConfig
from mtdist.errors import ConfigError
from mtdist.logs import log_to
from mtdist.training.data import TrainingData
from mtdist.training.from_text.other_nodes import make_join_data, prepare_and_launch
from mtdist.training.reports.status_outputs import require_replaceable_status_file, show_status
from mtdist.training.result import (
    RESULT_FILE_VARIABLE,
    TrainResult,
    read_result,
    reserve_result_file,
)
from mtdist.training.saving.restore_file import make_missing_file_error

logger = logging.getLogger(__name__)

_WORKER_ENVIRONMENT = {
    # Batches differ in shape, so oneDNN's 1024 cached CPU kernels cost 500 MB and gain nothing.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
    # glibc would cache the small blocks that are left over from aligning tensors. Those blocks keep
    # freed memory from merging, and the fragmentation costs a seventh of the peak memory.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


def train(config: TrainConfig) -> TrainResult:
    """Run this node's part of a training run to its end, as `mtdist train` does.

    Returns this node's best checkpoint and its scores.
    Raises an `MtdistError` if the run fails, or an `InterruptError` if a signal stops it.
    """
    log_to(sys.stdout)
    if config.validation.splitting.no_sentence_split and not config.is_from_text:
        raise ConfigError("--no-sentence-split is for training from text, and not for a data-bin.")
    placement = place_ranks(config.cluster, gpus := count_gpus(config.device))
    if 0 in placement.local_ranks:
        _require_dashboard_libraries(config.log)
        _check_restore_file(config, is_only_node=len(placement.local_ranks) == placement.world_size)
    return prepare_and_launch(config, placement, gpus, _launch)


def _launch(config: TrainConfig, placement: Placement, inputs: TextInputs | None) -> TrainResult:
    save_dir = config.checkpoints.save_dir
    is_save_dir_read_only = config.checkpoints.no_save and has_any_checkpoint(save_dir)
    if is_save_dir_read_only:
        config = _drop_outputs_in_save_dir(config)
    if config.log.status_file:
        require_replaceable_status_file(config.log.status_file, save_dir)
    if idle := config.optimization.schedule.unused_flags:
        scheduler = config.optimization.schedule.scheduler
        logger.info("%s: no effect with --lr-scheduler %s", ", ".join(idle), scheduler)
    if not config.optimization.has_limit:
        logger.warning(
            "this run has no limit, so it trains until it is stopped or its learning rate runs "
            "out. --max-epoch, --max-update, --stop-time-hours and --patience "
            "each set a limit."
        )
    needs_digest = placement.rendezvous is not None and not read_user_token()
    summary = TrainingData(config).summarize(with_digest=needs_digest)
    # The hash of the text admits a node even before it has node0's ids, or if those have changed.
    digests = [*(summary.digest or ()), inputs.digest] if inputs else summary.digest
    with (
        nullcontext() if is_save_dir_read_only else lock_save_dir(save_dir, placement.rendezvous),
        show_status(config.log, is_first_on_node=placement.first_local_rank == 0) as on_status,
        reserve_result_file() as result_file,
    ):
        job = Job(
            "mtdist.training.worker",
            config,
            config.cluster,
            placement,
            facts=summary.facts,
            data_digest=digests,
            environment=_WORKER_ENVIRONMENT | {RESULT_FILE_VARIABLE: str(result_file)},
            join_data=make_join_data(config, summary, inputs),
            on_status=on_status,
        )
        launch(job)
        return read_result(result_file)


def _check_restore_file(config: TrainConfig, *, is_only_node: bool) -> None:
    """Report a missing file to start from, unless this node has a checkpoint to resume."""
    missing = make_missing_file_error(config)
    if missing and not has_last_checkpoint(config.checkpoints.save_dir):
        if is_only_node:
            raise missing
        logger.warning("%s The run will stop, unless another node has its checkpoint.", missing)


def _drop_outputs_in_save_dir(config: TrainConfig) -> TrainConfig:
    """Drop the dashboard and the status file if they lie in the save folder."""
    folder, log = config.checkpoints.save_dir, config.log
    for name in ("tensorboard_logdir", "status_file"):
        if (path := getattr(log, name)) and path.resolve().is_relative_to(folder.resolve()):
            logger.warning("%s is not written: --no-save leaves %s as it is", path, folder)
            log = replace(log, **{name: None})  # type: ignore[arg-type]
    return replace(config, log=log)


def _require_dashboard_libraries(config: LogConfig) -> None:
    wanted = {"tensorboard": config.tensorboard_logdir, "wandb": config.wandb_project}
    for name, setting in wanted.items():
        if setting and not importlib.util.find_spec(name):
            raise ConfigError(f"Logging to {name} needs: pip install {name}")
