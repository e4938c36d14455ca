"""This program is the training worker, which each supervisor starts once for each attempt."""

import logging
import os
import socket
from functools import partial
from pathlib import Path

import torch

from mtdist.cluster.worker.backend import connect
from mtdist.cluster.worker.group import Group
from mtdist.cluster.worker.supervisor_link import supervised
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import build
from mtdist.errors import DataError, describe_os_error
from mtdist.model.device import describe_device, is_out_of_memory, pick_device
from mtdist.training.build import build_trainer
from mtdist.training.data import TrainingData
from mtdist.training.out_of_memory import make_model_too_large_error
from mtdist.training.result import write_result
from mtdist.training.saving.restore_file import require_restore_file_in_group
from mtdist.training.validation.ending import conclude_run

logger = logging.getLogger("mtdist.training")


def main() -> None:
    with supervised() as supervisor:
        config = build(TrainConfig, supervisor.assignment.options)
        device = pick_device(config.device, supervisor.assignment.local_rank)
        torch.set_flush_denormal(True)  # tiny probabilities would slow a CPU many times over
        data = TrainingData(config, expected=supervisor.assignment.facts)
        check_restore_file = partial(require_restore_file_in_group, config)
        connection = connect(
            supervisor, config.cluster, device, before_measuring=check_restore_file
        )
        _split_cores_between_ranks(connection.group)
        try:
            with build_trainer(data, device, connection, supervisor) as trainer:
                trainer.train()
                write_result(conclude_run(trainer, supervisor.heartbeat))
        except Exception as error:
            if is_out_of_memory(error):  # not in a batch, so smaller slices would not help
                raise make_model_too_large_error(describe_device(device)) from None
            if isinstance(error, OSError):
                raise DataError(f"{describe_os_error(error)}.") from None
            raise


def _split_cores_between_ranks(group: Group) -> None:
    """Divide the threads between ranks that share cores, because oversubscription is slow."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    machine = boot_id.read_text() if boot_id.exists() else socket.gethostname()
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    rank_count = group.all_gather_list([machine, cores]).count([machine, cores])
    if rank_count > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // rank_count))


if __name__ == "__main__":
    main()
