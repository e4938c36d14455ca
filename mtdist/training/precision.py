"""This module settles the one precision that all ranks train in."""

import logging

import torch

from mtdist.cluster.worker.group import Group
from mtdist.config.sections.device import Precision
from mtdist.model.device import DTYPES, describe_device, has_fast_int8, list_fast_precisions
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.training.data import TrainingData

logger = logging.getLogger(__name__)


def agree_on_precision(data: TrainingData, device: torch.device, group: Group) -> Precision:
    """Return --precision, or the best precision that is fast on every rank.

    That is for `auto`, and for `int8` where it does not apply, so that one recipe suits any node.
    """
    supported, wanted = list_fast_precisions(device), data.config.device.precision
    if wanted == "int8":
        # transformers' layers and compiled ones do not call the int8 kernel.
        is_native = isinstance(data.tokenizer, NativeTokenizer)
        if is_native and not data.config.parallel.compile and has_fast_int8(device):
            supported = ["int8", *supported]
    elif wanted != "auto":
        if wanted not in supported:
            logger.warning(
                "%s is slow on %s: try --precision auto", wanted, describe_device(device)
            )
        return wanted
    return _choose_shared(supported, group)


def agree_on_muon_dtype(precision: Precision, device: torch.device, group: Group) -> torch.dtype:
    """Return the dtype that Muon orthogonalises in. int8 is too coarse for that."""
    if precision == "int8":
        precision = _choose_shared(list_fast_precisions(device), group)
    return DTYPES[precision]


def _choose_shared(supported: list[Precision], group: Group) -> Precision:
    by_rank: list[list[Precision]] = group.all_gather_list(supported)
    return next(choice for choice in by_rank[0] if all(choice in other for other in by_rank))
