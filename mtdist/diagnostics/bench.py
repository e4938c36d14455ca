"""`mtdist bench`, in the process that the user starts."""

from mtdist.cluster.job import Job
from mtdist.cluster.launcher import launch
from mtdist.cluster.placement import count_gpus, place_ranks
from mtdist.config.diagnostics import BenchConfig
from mtdist.errors import ConfigError


def bench(config: BenchConfig) -> None:
    gpus = count_gpus(config.device)
    if 0 < gpus < config.ngpus:
        raise ConfigError(f"-g {config.ngpus} asks for more GPUs than this node's {gpus}.")
    placement = place_ranks(config.cluster, gpus, default_count=config.ngpus)
    if config.sweep.root >= placement.world_size:
        raise ConfigError(f"-r {config.sweep.root} is not one of the {placement.world_size} ranks.")
    launch(Job("mtdist.diagnostics.bench_worker", config, config.cluster, placement))
