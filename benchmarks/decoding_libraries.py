"""This benchmark times mtdist's search beside another library's, on one core and in fp32.

Run it as `python -m benchmarks.decoding_libraries MODEL TEXT`, with nothing else running. A
checkpoint is compared with CTranslate2, and a T5 that translates English to German with
transformers' `generate`. It exits with 1 if mtdist misses its target.
"""

import argparse
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import ctranslate2
import torch
import transformers

import mtdist
from benchmarks import contest
from benchmarks.finetuning.seq2seq_trainer import PROMPT
from mtdist.allocator import keep_freed_memory
from mtdist.checkpoint.file_types import is_pretrained
from mtdist.interop.loading import load_checkpoint

MAX_LENGTH = 201  # as in mtdist, with the end of the sentence


def translate_in_ctranslate2(translator, tokenizer, lines, beam, batch):
    tokens, target = tokenizer.list_tokens("source"), tokenizer.list_tokens("target")
    ids = {token: index for index, token in enumerate(target)}
    sources = [[tokens[index] for index in source[:-1]] for source in tokenizer.encode(lines)]
    options = {"beam_size": beam, "max_batch_size": batch, "max_decoding_length": MAX_LENGTH}
    results = translator.translate_batch(sources, **options)  # which sorts by length
    return [tokenizer.decode([ids[token] for token in r.hypotheses[0]]) for r in results]


def translate_in_transformers(model, tokenizer, lines, beam, batch):
    sources, found = tokenizer([PROMPT + line for line in lines]).input_ids, {}
    order = sorted(range(len(lines)), key=lambda index: len(sources[index]))
    options = {"num_beams": beam, "max_new_tokens": MAX_LENGTH, "early_stopping": beam > 1}
    for indices in (order[start : start + batch] for start in range(0, len(order), batch)):
        inputs = tokenizer.pad({"input_ids": [sources[i] for i in indices]}, return_tensors="pt")
        texts = tokenizer.batch_decode(model.generate(**inputs, **options), True)
        found |= zip(indices, texts, strict=True)
    return [found[index] for index in range(len(lines))]


def load_other_library(model):
    """Return the library's name, its function to translate, and the ratio that is the target."""
    if is_pretrained(model):
        network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        return "transformers", partial(translate_in_transformers, network, tokenizer), 1.5
    with tempfile.TemporaryDirectory() as folder:
        mtdist.export(model, to="ctranslate2", output=f"{folder}/model")
        loaded = ctranslate2.Translator(f"{folder}/model", compute_type="float32", intra_threads=1)
    tokenizer = load_checkpoint(model).tokenizer
    return "CTranslate2", partial(translate_in_ctranslate2, loaded, tokenizer), 1.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--beam", type=int, default=5)
    parser.add_argument("--batch", type=int, default=32, help="the other library's, in sentences")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, contest.pick_cores(1))
    torch.set_num_threads(1)
    keep_freed_memory()  # as the commands do. It helps both libraries.

    lines, beam = arguments.text.read_text().splitlines(), arguments.beam
    languages = {"source_lang": "en", "target_lang": "de"} if is_pretrained(arguments.model) else {}
    ours = mtdist.Translator(arguments.model, beam=beam, no_sentence_split=True, cpu=True)
    other, theirs, target = load_other_library(arguments.model)
    programs = {
        other: partial(theirs, lines, beam, arguments.batch),
        "mtdist": partial(ours.translate, lines, **languages),
    }
    rates, outputs = {name: [] for name in programs}, {}
    for _ in range(arguments.rounds):
        for name, translate in programs.items():
            started = time.perf_counter()
            outputs[name] = translate()
            rates[name].append(len(lines) / (time.perf_counter() - started))

    print(f"Beam {beam} in fp32 on one core of {contest.describe_cpu()}; medians (min-max)")
    for name, own in rates.items():
        print(f"{name:13}{contest.format_spread(own, '.1f')} sentences a second")
    same = sum(a == b for a, b in zip(*outputs.values(), strict=True))
    print(f"{same} of {len(lines)} translations are the same")
    ratios = [mine / others for others, mine in zip(*rates.values(), strict=True)]
    sys.exit(not contest.report_ratios(ratios, target, f"times {other}"))


if __name__ == "__main__":
    main()
