"""Checks what can be checked on this node, then hands the run to the supervisors."""

import sys

from mtdist.cluster.interfaces import choose_interface
from mtdist.cluster.launcher import launch
from mtdist.cluster.placement import count_gpus, place_ranks
from mtdist.cluster.rendezvous import LOOPBACK
from mtdist.cluster.supervisor import Job
from mtdist.config.options import build, flag_name, flatten, shared_options
from mtdist.config.train import TrainConfig
from mtdist.logs import log_to
from mtdist.training.inputs import TrainingData
from mtdist.version import __version__

_WORKER_ENVIRONMENT = {
    # Keep freed memory: glibc would hand each large tensor back, and fault it in again next time.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    # Batches differ in shape, so oneDNN's 1024 cached CPU kernels cost 500 MB and gain nothing.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
    # Or the store warns about every peer that has no reverse DNS entry.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


def train(config: TrainConfig) -> None:
    """Run this node's part of a training run to its end, as `mtdist train` does.

    Raises an `MtdistError` if the run fails, or an `InterruptError` if a signal stops it.
    """
    log_to(sys.stdout)
    data = TrainingData(config)
    gpus = 0 if config.device.cpu else count_gpus()
    placement = place_ranks(config.cluster, gpus and max(1, gpus - config.device.device_id))
    if placement.world_size > 1:
        choose_interface(config.cluster.socket_ifname, LOOPBACK)  # a wrong name fails here and now

    options = flatten(config) | {"distributed_world_size": placement.nominal_world_size}
    config = build(TrainConfig, options)
    settings = {flag_name(name): str(value) for name, value in shared_options(config).items()}
    identity = {"mtdist version": __version__, **data.fingerprints(), **settings}
    job = Job("mtdist.training.worker", options, identity, _WORKER_ENVIRONMENT, config.cluster)
    launch(job, placement)
