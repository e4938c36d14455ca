"""Checks what can be checked on this node, then hands the run to the supervisors."""

import sys

from mtdist.cluster.job import Invitation, Job
from mtdist.cluster.launcher import launch
from mtdist.cluster.placement import count_gpus, place_ranks
from mtdist.config.options import flatten
from mtdist.config.train import TrainConfig
from mtdist.logs import log_to
from mtdist.training.inputs import TrainingData

_WORKER_ENVIRONMENT = {
    # Keep freed memory: glibc would hand each large tensor back, and fault it in again next time.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    # Batches differ in shape, so oneDNN's 1024 cached CPU kernels cost 500 MB and gain nothing.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


def train(config: TrainConfig) -> None:
    """Run this node's part of a training run to its end, as `mtdist train` does.

    Raises an `MtdistError` if the run fails, or an `InterruptError` if a signal stops it.
    """
    log_to(sys.stdout)
    placement = place_ranks(config.cluster, count_gpus(config.device))
    data = TrainingData(config)
    resolved = {
        "source_lang": data.vocabularies.source.language,
        "target_lang": data.vocabularies.target.language,
        "distributed_world_size": placement.nominal_world_size,
    }
    launch(
        Job(
            "mtdist.training.worker",
            config,
            config.cluster,
            placement,
            facts=data.fingerprints(),
            environment=_WORKER_ENVIRONMENT,
            invitation=Invitation(flatten(config) | resolved, data.files()),
        )
    )
