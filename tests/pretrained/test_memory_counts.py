"""These tests count the memory that real shapes need on a card, with the options that are chosen.

The count is the training state, what a pass keeps for backward, and a margin for the rest.
"""

from dataclasses import replace

import pytest
import torch
import transformers

from mtdist import ConfigError, load_config
from mtdist.audio.clips import Clip
from mtdist.config.choices.facts import CorpusSize, Hardware
from mtdist.config.choices.pretrained import choose_finetuning_options
from mtdist.config.choices.speech import choose_speech_options
from mtdist.interop.loading import load_checkpoint
from mtdist.model.pretrained.spec import AUTO_CLASSES
from mtdist.training.from_text.pretrained import collect_advice
from mtdist.training.memory_need import require_room
from tests.support.like_a_gpu import META, LikeAGpu
from tests.support.speech import write_clips

MARGIN = 1.3e9  # for CUDA itself, a chunk of logits, and the tensors that backward has in flight
SMOLLM2_1_7B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
SMOLLM2_1_7B |= {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64}
WHISPER_SMALL = {"d_model": 768, "max_target_positions": 448}
for stack in ("encoder", "decoder"):
    WHISPER_SMALL |= {f"{stack}_{name}": 12 for name in ("layers", "attention_heads")}
    WHISPER_SMALL[f"{stack}_ffn_dim"] = 3072


def enlarge(folder, shape, lora_rank):
    """Return a checkpoint of this shape, whose weights take no memory."""
    checkpoint = load_checkpoint(folder)
    spec = replace(checkpoint.pretrained, config=checkpoint.pretrained.config | shape)
    auto_class = getattr(transformers, AUTO_CLASSES[checkpoint.tokenizer.family.architecture])
    with META:
        network = auto_class.from_config(transformers.AutoConfig.for_model(**spec.config))
    weights = {name: torch.ones(()).expand(p.shape) for name, p in network.named_parameters()}
    options = replace(checkpoint.model_config, lora_rank=lora_rank)
    return replace(checkpoint, model_config=options, weights=weights, pretrained=spec)


def count_activations(model, sources, targets):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage()] = tensor
        return tensor

    with LikeAGpu(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(model.make_batch(sources, targets, META))
    weights = {parameter.untyped_storage() for parameter in model.parameters()}
    return sum(storage.nbytes() for storage in kept.keys() - weights)


def assert_fits(gigabytes, model, activations, monkeypatch, world_size=1, **options):
    config, dtype = load_config(data=".", **options), next(model.parameters()).dtype
    room = gigabytes * 2**30 - MARGIN - activations
    monkeypatch.setattr("mtdist.training.memory_need.describe_device", str)
    monkeypatch.setattr("mtdist.training.memory_need.measure_room", lambda device: room)
    require_room(model, config, META, dtype, world_size)
    room /= 3
    with pytest.raises(ConfigError, match="too little memory") as refusal:
        require_room(model, config, META, dtype, world_size)
    print(f"activations: {activations / 1e9:.1f} GB. {refusal.value}")


def test_a_model_of_1_7_billion_with_lora_fits_8_gb_in_bf16(tiny_model, monkeypatch):
    checkpoint = enlarge(tiny_model("llama"), SMOLLM2_1_7B | {"vocab_size": 49152}, lora_rank=16)
    model = checkpoint.build_model().to(META, torch.bfloat16).train()
    assert sum(p.numel() for p in model.parameters() if not p.requires_grad) > 1.7e9
    advice = collect_advice(checkpoint.pretrained, checkpoint.tokenizer)
    chosen = choose_finetuning_options(CorpusSize(), Hardware(), {}, {"lora_rank": 16}, advice)
    # At worst, both sides are as long as the limit allows, and the pairs have no start in common.
    sides = [[[first] * (chosen["max_tokens"] // 4) for first in range(4)]] * 2
    assert_fits(8, model, count_activations(model, *sides), monkeypatch)


def test_whisper_small_on_two_sharded_ranks_fits_11_gb_in_fp32(tiny_model, monkeypatch, tmp_path):
    checkpoint = enlarge(tiny_model("whisper"), WHISPER_SMALL | {"vocab_size": 51865}, lora_rank=0)
    model = checkpoint.build_model().to(META).train()
    assert sum(p.numel() for p in model.parameters()) > 241e6
    advice = collect_advice(checkpoint.pretrained, checkpoint.tokenizer)
    chosen = choose_speech_options(CorpusSize(), Hardware(2), {}, {"lora_rank": 0}, advice)
    clips = [Clip(write_clips(tmp_path).parent / "clips/0.wav")] * chosen["batch_size"]
    activations = count_activations(model, clips, [[1] * 448] * len(clips))
    assert_fits(11, model, activations, monkeypatch, 2, ddp_backend="fully_sharded")
