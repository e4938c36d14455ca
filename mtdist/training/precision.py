"""This module settles the one precision that all ranks train in."""

import logging

import torch

from mtdist.cluster.worker.group import Group
from mtdist.config.commands.train import TrainConfig
from mtdist.config.sections.device import Precision
from mtdist.model.device import DTYPES, describe_device, has_fast_int8, list_fast_precisions
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer
from mtdist.training.saving.starting import StartingPoint

logger = logging.getLogger(__name__)


def agree_on_precision(
    config: TrainConfig, start: StartingPoint, device: torch.device, group: Group
) -> Precision:
    """Return --precision, or the best precision that suits the model and is fast on every rank.

    That is for `auto`, and for `int8` where it does not apply, so that one recipe suits any node.
    """
    supported, wanted = list_fast_precisions(device), config.device.precision
    if wanted not in ("auto", "int8"):
        if wanted not in supported:
            logger.warning(
                "%s is slow on %s: try --precision auto", wanted, describe_device(device)
            )
        return wanted
    if start.pretrained:
        assert isinstance(start.tokenizer, PretrainedTokenizer)
        if start.tokenizer.family.overflows_fp16(start.pretrained.config):
            supported = [precision for precision in supported if precision != "fp16"]
    # Compiled layers do not call the int8 kernel, and neither do transformers' own.
    elif wanted == "int8" and not config.parallel.compile and has_fast_int8(device):
        supported = ["int8", *supported]
    agreed = _choose_shared(supported, group)
    if wanted == "int8" and agreed != wanted:
        logger.info(
            "int8 does not apply. It needs CPUs with AVX-512 VNNI but without AMX, mtdist's own "
            "transformer, and no --compile."
        )
    return agreed


def agree_on_muon_dtype(precision: Precision, device: torch.device, group: Group) -> torch.dtype:
    """Return the dtype that Muon orthogonalises in. int8 is too coarse for that."""
    if precision == "int8":
        precision = _choose_shared(list_fast_precisions(device), group)
    return DTYPES[precision]


def _choose_shared(supported: list[Precision], group: Group) -> Precision:
    by_rank: list[list[Precision]] = group.all_gather_list(supported)
    return next(choice for choice in by_rank[0] if all(choice in other for other in by_rank))
