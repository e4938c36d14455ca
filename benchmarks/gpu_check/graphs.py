"""This program counts the graphs that --compile makes, given a device and a precision."""

import sys
from functools import partial

import torch
from torch._dynamo.utils import counters

from mtdist.cluster.worker.group import Group
from mtdist.config.parsing.resolve import resolve
from mtdist.config.sections.device import DeviceChoice
from mtdist.config.sections.model import ModelConfig
from mtdist.config.sections.parallel import LinkConfig, ParallelConfig
from mtdist.model.device import DTYPES, pick_device
from mtdist.model.native.transformer import Transformer
from mtdist.text.dictionary import EOS
from mtdist.training.parallel.parallelize import parallelize

VOCABULARY = 400
# Sentences, and the longest source and target. SDPA pads masks whose width is no multiple of 8.
BATCHES = ((30, 12, 14), (7, 40, 33), (90, 5, 8), (16, 16, 16))
EXPECTED_GRAPHS = 3  # the probe's, the encoder layers' and the decoder layers'


def main() -> None:
    name, precision = sys.argv[1:]
    device = torch.device(name) if name == "meta" else pick_device(DeviceChoice())
    # This traces both passes as the real compiler does, but writes no kernels.
    torch.compile = partial(torch.compile, backend="aot_eager")
    shape = resolve(ModelConfig, [], {"arch": "transformer_tiny", "attention_dropout": 0.1})
    model, config = Transformer(shape, VOCABULARY, VOCABULARY), ParallelConfig(compile=True)
    parallelize(model.to(device), config, LinkConfig(), device, DTYPES[precision], Group())
    for count, *widths in BATCHES:
        sides = ([[5] * (width - 1 - i % 3) + [EOS] for i in range(count)] for width in widths)
        model(model.make_batch(*sides, device)).smoothed.backward()
    graphs, breaks = counters["stats"]["unique_graphs"], list(counters["graph_break"])
    print(f"traced {len(BATCHES)} batches on {device} in {precision}")
    print(f"{graphs} graphs of {EXPECTED_GRAPHS} expected, {len(breaks)} breaks", *breaks, sep="\n")
    sys.exit(graphs != EXPECTED_GRAPHS or bool(breaks))


if __name__ == "__main__":
    main()
