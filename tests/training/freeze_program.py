"""This program is one of test_freeze.py's two ranks. It trains every case and saves the result."""

import sys
from datetime import timedelta
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.fsdp import FSDPModule

from mtdist import load_config
from mtdist.cluster.worker.group import TorchGroup
from mtdist.model.factory import build_model
from mtdist.text.dictionary import FAIRSEQ_SPECIAL_IDS
from mtdist.training.parallel.drift import repair_drift
from tests.support.models import CPU
from tests.support.steps import make_step, take_update
from tests.support.word_model import T5_IDS, WordTokenizer, build_word_model, make_corpus

SHARDED = {"ddp_backend": "fully_sharded"}
TIED = {"share_all_embeddings": True}
LEAN = {"cpu_offload": True, "checkpoint_activations": True}
# Two ranks compute what one rank does in these cases.
EXACT_CASES = {
    f"{name}, {kind}": options | backend
    for kind, backend in (("replicated", {}), ("sharded", SHARDED))
    for name, options in {
        "encoder": {"freeze": "encoder"},
        "decoder": {"freeze": "decoder"},
        "embeddings": {"freeze": "embeddings"},
        "tied encoder": {"freeze": "encoder"} | TIED,
        "decoder and embeddings, lean": {"freeze": "decoder,embeddings"} | LEAN,
        "tied embeddings, lean": {"freeze": "embeddings"} | TIED | LEAN,
        "unused parameters": {"word_model": True},
        "unused parameters, lean": {"word_model": True, "freeze": "embeddings"} | LEAN,
    }.items()
} | {
    "unused parameters, torch 2.11": {"word_model": True, "has_old_fsdp": True} | SHARDED,
    "unused and frozen parameters, torch 2.11": (
        {"word_model": True, "has_old_fsdp": True, "freeze": "embeddings"} | SHARDED | LEAN
    ),
    "muon": {"freeze": "encoder", "optimizer": "muon"},
    "unequal random weights": {"freeze": "encoder", "is_fresh": True},
    "compiled, sharded": {"freeze": "encoder", "compile": True, "dropout": 0} | SHARDED | LEAN,
}
CASES = EXACT_CASES | {
    "bf16": {"freeze": "encoder", "precision": "bf16"},
    "bf16, sharded": {"freeze": "encoder", "precision": "bf16"} | SHARDED,
    "int8": {"freeze": "encoder", "grad_compress": "int8"},
    "sync every": {"freeze": "decoder", "sync_every": 2},
    "drift": {"freeze": "encoder", "precision": "bf16", "drifts": True},
}
# Pair 0 alone uses the word model's rare parameters. It goes to rank 1, to no rank, to rank 1's
# first pass of two, and to rank 0 while rank 1 is idle.
# No micro-batch has a single pair, since torch compiles again for a size of 1.
UPDATES = [
    [[1, 2, 3], [0, 4]],
    [[5, 6], [7, 8]],
    [[1, 2, 3, 5, 6, 7], [0, 9, 8], [4, 7]],
    [[0, 5, 6]],
]
_RECIPE = {"arch": "transformer_tiny", "encoder_embed_dim": 16, "encoder_ffn_embed_dim": 24}
_RECIPE |= {"weight_decay": 0.1, "clip_norm": 0.5, "lr": 0.01, "adam_eps": 1e-4}


def train(group, has_old_fsdp=False, **options):
    """Take the updates, and return what the tests compare."""
    with pytest.MonkeyPatch.context() as patch:
        if has_old_fsdp:
            patch.delattr(FSDPModule, "set_reduce_scatter_unused_params", raising=False)
        return _train(group, **options)


def _train(group, word_model=False, is_fresh=False, drifts=False, precision="fp32", **options):
    build, ids = (build_word_model, T5_IDS) if word_model else (build_model, FAIRSEQ_SPECIAL_IDS)
    tokenizer, corpus = WordTokenizer(ids), make_corpus(10, ids.eos)
    if is_fresh:  # as on different CPUs, the ranks draw different weights
        options |= {"seed": 1 + group.rank, "dropout": 0}
    config = load_config(data=".", **_RECIPE | options)
    torch.manual_seed(1 if is_fresh else 99)
    initial = {name: p.detach() for name, p in build(config.model, tokenizer).named_parameters()}
    with mock.patch("mtdist.training.model_state.build_model", build):
        step = make_step(config, tokenizer, group, CPU, precision, None if is_fresh else initial)
        state, norms = step.state, []
        with mock.patch.object(group, "start_all_reduce", wraps=group.start_all_reduce) as reduce:
            for update in UPDATES:
                norms.append(take_update(step, corpus, [*map(np.array, update)]).gradient_norm)
                if state.outer and state.outer.local_updates == config.link.sync_every:
                    state.outer.step()
        if drifts and group.rank:
            state.parameters.model.encoder.embed_tokens.weight.data[5] += 1
        with mock.patch.object(group, "broadcast", wraps=group.broadcast) as broadcast:
            drifted = repair_drift(state, group)
        checkpoint, model = state.snapshot(None, keep=True), state.gather_model()
    return {
        "initial": initial,
        "weights": dict(checkpoint.weights),
        "computing weights": {name: p.detach().clone() for name, p in model.named_parameters()},
        "moments": dict(checkpoint.training.optimizer),
        "trainable": list(state.parameters.trainable),
        "norms": norms,
        "graphs": counters["stats"].pop("unique_graphs", 0),
        "reduced elements": sum(call.args[0].numel() for call in reduce.call_args_list),
        "drifted": drifted,
        "repaired vectors": broadcast.call_count,
    }


def main(rank, compiler):
    store, timeout = dist.FileStore("store", 2), timedelta(minutes=2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    torch.compile = partial(torch.compile, backend=compiler)
    group = TorchGroup(CPU)
    torch.save({name: train(group, **options) for name, options in CASES.items()}, f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
