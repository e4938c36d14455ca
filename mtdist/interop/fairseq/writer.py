"""This module exports a model for fairseq, with its dictionaries beside it."""

import argparse
import logging
import shlex
from dataclasses import replace

import torch

from mtdist.config.options import Values, flatten
from mtdist.data.databin.reader import locate_dictionary
from mtdist.interop.export_job import BEAM, ExportJob
from mtdist.interop.export_tokenizer import (
    escape_spaces_in_pieces,
    list_tags,
    name_subword_file,
    write_subword_files,
)
from mtdist.interop.fairseq.flags import DIRECTIONS_FLAG
from mtdist.interop.fairseq.weights import split_projections
from mtdist.interop.usage_example import (
    UsageExample,
    format_language_parameter,
    generate_tokenizer_code,
    list_packages,
)
from mtdist.text.subwords.sentencepiece import BYTE_PIECES

logger = logging.getLogger(__name__)

_MODEL_FILE = "model.pt"
_STACK_VERSION = 3.0  # below it, fairseq drops the norm after a pre-norm stack

_EXAMPLE = """
{imports}

folder = {folder!r}
model = TransformerModel.from_pretrained(folder, {model_file!r}).eval()
{tokenizer_code}

def translate(sentences{language}):
    pieces = [' '.join(split(sentence{language})[:{max_input}]) for sentence in sentences]
    return [join(output.split(' ')) for output in model.translate(pieces, beam={beam})]
"""


def write_fairseq(job: ExportJob) -> UsageExample:
    """Write the checkpoint, dictionaries and subword files, and return the example."""
    # fairseq splits its input at every kind of space, after sentencepiece has run.
    tokenizer = replace(job.tokenizer, source=escape_spaces_in_pieces(job.tokenizer.source))
    job = replace(job, tokenizer=tokenizer)
    try:
        with (job.staging / _MODEL_FILE).open("wb") as file:
            torch.save(_build_checkpoint(job), file)
    except RuntimeError as error:  # torch's own error hides that of a full disk
        raise error.__context__ or error from None
    for side in tokenizer.sides:
        path = locate_dictionary(job.staging, side.language)
        path.write_bytes(side.dictionary.as_text().encode())
    write_subword_files(tokenizer, job.staging)
    packages = ["fairseq", *list_packages(tokenizer)]
    # fairseq-interactive would split a language tag, and print an emoji as <0xF0><0x9F> and so on.
    if job.language_tags or set(BYTE_PIECES).issubset(tokenizer.list_tokens("target")):
        return UsageExample(packages, _generate_code(job))
    if tags := list_tags(tokenizer.source):
        logger.warning(
            f"fairseq's --bpe splits tags such as {tags[0]}. Give it text that has tags in pieces, "
            "and drop --bpe and --sentencepiece-model from the command."
        )
    return UsageExample(packages, _format_command(job), syntax="sh")


def _build_checkpoint(job: ExportJob) -> Values:
    """Return a checkpoint with flat `args`, the one layout that all versions of fairseq read."""
    config = job.checkpoint.model_config
    source, target = job.tokenizer.sides
    flags = flatten(config) | {
        "arch": "transformer",
        "task": "translation",
        "criterion": "cross_entropy",
        "data": ".",
        "source_lang": source.language,
        "target_lang": target.language,
    }
    if len(directions := job.tokenizer.language_pairs) > 1:
        flags[DIRECTIONS_FLAG] = [list(pair) for pair in directions]
    if config.share_all_embeddings and source.dictionary != target.dictionary:
        # fairseq shares only between equal dictionaries, so the encoder gets a copy of the matrix.
        flags |= {"share_all_embeddings": False, "share_decoder_input_output_embed": True}
    model = split_projections(job.untie_weights())
    for name, shape in job.stacks.items():
        model[f"{name}.version"] = torch.tensor([_STACK_VERSION])
        if not (shape.learned_positions or config.no_token_positional_embeddings):
            model[f"{name}.embed_positions._float_tensor"] = torch.zeros(1)
    start = {
        "criterion_name": "CrossEntropyCriterion",
        "optimizer_name": "FairseqAdam",
        "lr_scheduler_state": {"best": None},
        "num_updates": 0,
    }
    return {
        "args": argparse.Namespace(**flags),
        "model": model,
        "optimizer_history": [start],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }


def _generate_code(job: ExportJob) -> str:
    imports, tokenizer_code = generate_tokenizer_code(job.tokenizer, job.language_tags)
    return _EXAMPLE.format(
        imports="\n".join([*imports, "from fairseq.models.transformer import TransformerModel"]),
        folder=str(job.config.output),
        model_file=_MODEL_FILE,
        tokenizer_code=tokenizer_code,
        language=format_language_parameter(job.language_tags),
        max_input=job.checkpoint.model_config.max_source_positions - 1,
        beam=BEAM,
    )


def _format_command(job: ExportJob) -> str:
    pipeline, folder = job.tokenizer.source, job.config.output
    source, target = (side.language for side in job.tokenizer.sides)
    lines = [
        ["fairseq-interactive", folder, "--path", folder / _MODEL_FILE, "-s", source, "-t", target]
    ]
    if moses := pipeline.moses:
        switches = {
            "--moses-no-dash-splits": not moses.splits_dashes,
            "--moses-no-escape": not moses.escapes,
        }
        lines.append(["--tokenizer", "moses", *(flag for flag, is_on in switches.items() if is_on)])
    subword_file = folder / name_subword_file(pipeline)
    if pipeline.sentencepiece:
        lines.append(["--bpe", "sentencepiece", "--sentencepiece-model", subword_file])
    elif pipeline.subwords:
        lines.append(["--bpe", "subword_nmt", "--bpe-codes", subword_file])
    return " \\\n    ".join(shlex.join(map(str, words)) for words in lines)
