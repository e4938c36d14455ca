"""mtdist trains translation models across ordinary machines. These names are its public API."""

import importlib
from typing import TYPE_CHECKING

from mtdist.errors import ClusterError, ConfigError, DataError, InterruptError, MtdistError
from mtdist.model.cpu.threads import shorten_spinning
from mtdist.version import __version__

if TYPE_CHECKING:
    from mtdist.config.parsing.resolve import load_config
    from mtdist.decoding.evaluation import evaluate
    from mtdist.decoding.translator import Translator
    from mtdist.interop.export import export
    from mtdist.metrics.evaluation_scores import Evaluation
    from mtdist.training.commands.train import train
    from mtdist.training.result import TrainResult

__all__ = [
    "ClusterError",
    "ConfigError",
    "DataError",
    "Evaluation",
    "InterruptError",
    "MtdistError",
    "TrainResult",
    "Translator",
    "__version__",
    "evaluate",
    "export",
    "load_config",
    "train",
]

# This takes effect only before torch is imported, and every command and worker starts here.
shorten_spinning()

# These are imported on first use, so that `--help` and the supervisors never import torch.
_LAZY_MODULES = {
    "evaluate": "mtdist.decoding.evaluation",
    "Evaluation": "mtdist.metrics.evaluation_scores",
    "export": "mtdist.interop.export",
    "load_config": "mtdist.config.parsing.resolve",
    "Translator": "mtdist.decoding.translator",
    "TrainResult": "mtdist.training.result",
    "train": "mtdist.training.commands.train",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'mtdist' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
