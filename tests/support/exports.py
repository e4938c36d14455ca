"""This module makes models to export, and decodes with them in mtdist for comparison."""

import random

import torch

from mtdist.checkpoint.file import Checkpoint, write_checkpoint
from mtdist.config.commands.export import ExportConfig
from mtdist.config.parsing.flags import parse_flags
from mtdist.config.parsing.resolve import resolve
from mtdist.config.sections.decoding import SearchConfig
from mtdist.config.sections.model import ModelConfig
from mtdist.decoding.beam_search import beam_search
from mtdist.interop.export import write_export
from mtdist.model.native.transformer import Transformer
from mtdist.text.dictionary import EOS, Dictionary
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import TextPipeline

SMALL = {"arch": "transformer_tiny", "encoder_embed_dim": 16, "encoder_ffn_embed_dim": 24}
PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}
LEARNED = {"encoder_learned_pos": True, "decoder_learned_pos": True}


def random_checkpoint(sizes=(40, 40), tokenizer=None, seed=0, **options):
    """Return a small random model. Without `tokenizer`, its words are w4, w5 and so on, by id."""
    tokenizer = tokenizer or NativeTokenizer(
        *(
            TextPipeline(language, Dictionary((f"w{index}", 1) for index in range(4, size)))
            for language, size in zip(("en", "de"), sizes, strict=True)
        )
    )
    config = resolve(ModelConfig, [], SMALL | options)
    torch.manual_seed(seed)
    model = Transformer(config, tokenizer.source_size, tokenizer.target_size)
    # Fresh biases and norms are all zeros and ones, which would hide their misuse.
    weights = {n: p.detach() + 0.1 * torch.randn_like(p) for n, p in model.named_parameters()}
    return Checkpoint(config, tokenizer, weights)


def random_text(pipeline, count, seed):
    generator, words = random.Random(seed), pipeline.dictionary.symbols[EOS + 2 :]
    return [" ".join(generator.choices(words, k=generator.randint(1, 9))) for _ in range(count)]


def run_export(checkpoint, to, folder, *flags):
    """Export `checkpoint`, which may be a path, and return the code that the command prints."""
    if isinstance(checkpoint, Checkpoint):
        write_checkpoint(checkpoint, folder.with_suffix(".safetensors"))
        checkpoint = folder.with_suffix(".safetensors")
    arguments = [*map(str, (checkpoint, "--to", to, "--output", folder, *flags))]
    return write_export(parse_flags(ExportConfig, "mtdist export", arguments))


def run_python(code):
    """Run the printed code, and return the names that it defines."""
    names = {}
    exec(code, names)
    return names


def our_best(checkpoint, sources, **search):
    found = beam_search(checkpoint.build_model(), sources, SearchConfig(**search))
    return [best for best, *_ in found]


@torch.no_grad()
def our_log_probabilities(checkpoint, source, target):
    """Return the log probability of each token of `target`, given the tokens before it."""
    model = checkpoint.build_model()
    cache = model.start_decoding([source])
    steps = zip([EOS, *target], target, strict=False)
    return [model.decode_step(torch.tensor([last]), cache)[0, new].item() for last, new in steps]
