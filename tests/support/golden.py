"""Turns the models that real fairseq trained into mtdist checkpoints, to compare the numerics."""

import argparse

import torch

from mtdist.checkpoint.file import Checkpoint, TrainingState, write_checkpoint
from mtdist.config.common import DataBinConfig
from mtdist.config.model import ModelConfig
from mtdist.config.options import build
from mtdist.data.batching import BatchLimits, EpochPlan
from mtdist.data.data_bin import DataBin
from mtdist.model.transformer import Transformer
from mtdist.training.progress import Progress


def convert(folder, path):
    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(folder / "checkpoint_last.pt", weights_only=True)
    config = build(ModelConfig, vars(saved["cfg"]["model"]))
    vocabularies = DataBin(DataBinConfig(data=folder / "data-bin")).vocabularies
    model = Transformer(config, *(len(v.dictionary) for v in vocabularies))
    names = [name for name, _ in model.named_parameters()]

    training = None
    if "last_optimizer_state" in saved:
        # The optimizer numbers the parameters in the model's order, a tied one only once.
        first_names = {}
        for name, tensor in saved["model"].items():
            if not name.endswith(("version", "_float_tensor")):
                first_names.setdefault(tensor.data_ptr(), name)
        order, state = list(first_names.values()), saved["last_optimizer_state"]["state"]
        optimizer = {
            f"{average}.{name}": _stacked(name, {order[i]: s[average] for i, s in state.items()})
            for average in ("exp_avg", "exp_avg_sq")
            for name in names
        }
        updates = saved["optimizer_history"][-1]["num_updates"]
        progress = Progress(EpochPlan("", 1, BatchLimits(None), 1, 1), num_updates=updates)
        training = TrainingState("golden", {}, progress.as_values(), optimizer)
    weights = {name: _stacked(name, saved["model"]) for name in names}
    write_checkpoint(Checkpoint(config, vocabularies, weights, training), path)
    return path


def _stacked(name, tensors):
    for fused in ("qkv", "kv"):
        if f".{fused}_proj" in name:
            return torch.cat([tensors[name.replace(f".{fused}_", f".{part}_")] for part in fused])
    return tensors[name]
