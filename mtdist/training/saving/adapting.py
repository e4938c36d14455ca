"""This module turns a pretrained model into the one that a run trains."""

from dataclasses import replace

import torch

from mtdist.checkpoint.file import Checkpoint
from mtdist.model.pretrained.surgery import add_rows
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer
from mtdist.training.data import TrainingData


def adapt_pretrained(
    source: Checkpoint, data: TrainingData, origin: object, *, is_new_run: bool
) -> Checkpoint:
    """Return the model with the run's languages and tokens, and with new adapters if it has LoRA.

    A new run first merges what an earlier one has trained. A run that goes on keeps all as it is.
    """
    old, new = source.tokenizer, data.tokenizer
    assert isinstance(old, PretrainedTokenizer)
    if not (is_new_run and isinstance(new, PretrainedTokenizer) and _extends(new, old)):
        old.require_same_ids(new, origin)
        return source
    merged = source.merge()
    assert merged.pretrained
    spec, weights = merged.pretrained, merged.weights
    if new.description.added != old.description.added:
        spec, weights = add_rows(spec, weights, old, new)
    spec = replace(spec, runs=spec.runs + 1)
    adapted = Checkpoint(data.config.model, new, weights, source.training, spec)
    torch.manual_seed(data.config.optimization.seed)
    parameters = adapted.build_model().named_weights()  # which draws the adapters
    return replace(adapted, weights={name: p.data for name, p in parameters.items()})


def _extends(new: PretrainedTokenizer, old: PretrainedTokenizer) -> bool:
    """Return whether `new` has all tokens of `old`."""
    return set(old.list_tokens("target")) <= set(new.list_tokens("target"))
