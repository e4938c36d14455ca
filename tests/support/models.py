"""This module makes small random models and sentences."""

import random

import torch

from mtdist.config.parsing.resolve import resolve
from mtdist.config.sections.model import ModelConfig
from mtdist.model.native.transformer import Transformer
from mtdist.text.dictionary import EOS

CPU = torch.device("cpu")
VOCABULARY = 40


def random_model(vocabulary=VOCABULARY, **options):
    shape = {"arch": "transformer_tiny", "encoder_embed_dim": 16, "encoder_ffn_embed_dim": 24}
    config = resolve(ModelConfig, [], shape | {"dropout": 0} | options)
    torch.manual_seed(0)
    model = Transformer(config, vocabulary, vocabulary)
    # Fresh biases and norms are all zeros and ones, which would hide their misuse.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def random_sentences(count, seed, longest=12, vocabulary=VOCABULARY):
    generator = random.Random(seed)
    return [
        [*generator.choices(range(EOS + 1, vocabulary), k=generator.randrange(longest)), EOS]
        for _ in range(count)
    ]


class LinearModel(torch.nn.Linear):
    """This is as much of a model as an optimizer needs."""

    def named_weights(self):
        return dict(self.named_parameters())
