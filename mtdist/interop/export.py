"""This module runs `mtdist export`, which writes a model, its tokenizer and an example."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mtdist.checkpoint.file import Checkpoint
from mtdist.config.commands.export import ExportConfig
from mtdist.config.parsing.resolve import resolve
from mtdist.data.privacy import keep_private
from mtdist.errors import ConfigError
from mtdist.files import PARTIAL_SUFFIX, staged_folder
from mtdist.interop.ctranslate2 import write_ctranslate2
from mtdist.interop.export_job import ExportJob
from mtdist.interop.export_tokenizer import complete_tokenizer
from mtdist.interop.fairseq.writer import write_fairseq
from mtdist.interop.huggingface.pretrained_examples import write_model_card
from mtdist.interop.huggingface.pretrained_writer import PretrainedExport
from mtdist.interop.huggingface.writer import write_huggingface
from mtdist.interop.loading import load_with_data
from mtdist.interop.usage_example import UsageExample
from mtdist.text.native_tokenizer import as_native
from mtdist.text.pretrained.language_codes import is_same_language
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer

logger = logging.getLogger(__name__)

_WRITERS = {
    "ctranslate2": write_ctranslate2,
    "huggingface": write_huggingface,
    "fairseq": write_fairseq,
}


def export(
    checkpoint: str | os.PathLike[str], *, to: str, output: str | os.PathLike[str], **options: Any
) -> Path:
    """Convert a checkpoint for "ctranslate2", "huggingface", "peft" or "fairseq".

    `options` are the flags of `mtdist export`: `export(path, to=..., output=..., data="data-bin")`.
    It returns `output`, whose README.md shows how to translate with it.
    """
    config = resolve(ExportConfig, [], options | {"path": checkpoint, "to": to, "output": output})
    write_export(config)
    return config.output


def write_export(config: ExportConfig) -> str:
    """Write the folder, completely or not at all, and return the code that translates with it."""
    _require_unused(config.output)
    checkpoint, data_bin = load_with_data(
        config.path, config.data, config.source_lang, config.target_lang
    )
    folders = [data_bin.folder, config.path.parent] if data_bin else [config.path.parent]
    sources = [*config.path.iterdir()] if config.path.is_dir() else [config.path]
    checkpoint = replace(checkpoint, tokenizer=checkpoint.tokenizer.with_prompt(config.prompting))
    is_new = not config.output.exists()
    with staged_folder(config.output) as staging:
        if checkpoint.pretrained:
            usage, readme = _write_pretrained(config, checkpoint, staging)
        else:
            usage, readme = _write_native(config, checkpoint, folders, staging)
        (staging / "README.md").write_text(readme, "utf-8")
        keep_private(staging, config.output, sources, is_new=is_new)
    logger.info("wrote %s; its README.md holds these lines too", config.output)
    return usage.as_script()


def _write_native(
    config: ExportConfig, checkpoint: Checkpoint, folders: list[Path], staging: Path
) -> tuple[UsageExample, str]:
    """Write a model of mtdist's or fairseq's, and return its example and its README."""
    if config.to == "peft":
        raise ConfigError(f"{config.path} has no adapters. --to peft needs a run with --lora-rank.")
    tokenizer = complete_tokenizer(as_native(checkpoint.tokenizer), config.tokenizer, folders)
    usage = _WRITERS[config.to](ExportJob(config, checkpoint, tokenizer, staging))
    return usage, usage.as_readme(tokenizer.language_pairs)


def _write_pretrained(
    config: ExportConfig, checkpoint: Checkpoint, staging: Path
) -> tuple[UsageExample, str]:
    """Write a pretrained model, and return its example and its model card."""
    spec, tokenizer = checkpoint.pretrained, checkpoint.tokenizer.with_options(config.tokenizer)
    assert spec
    assert isinstance(tokenizer, PretrainedTokenizer)
    if config.source_lang or config.target_lang or not tokenizer.language_pairs:
        first = tokenizer.choose_direction(config.source_lang, config.target_lang)
        known = tokenizer.language_pairs
        if first not in known:  # the model may have it under other codes
            first = next((p for p in known if all(map(is_same_language, first, p))), first)
        tokenizer = tokenizer.with_languages([*dict.fromkeys([first, *known])])
    usage = PretrainedExport(config, checkpoint, spec, tokenizer, staging).write()
    library = "transformers" if config.to == "huggingface" else config.to
    return usage, write_model_card(spec, tokenizer, usage, library)


def _require_unused(folder: Path) -> None:
    # An export that was killed leaves its hidden staging folder, and nothing else.
    if folder.exists() and (
        not folder.is_dir() or any(file.suffix != PARTIAL_SUFFIX for file in folder.iterdir())
    ):
        raise ConfigError(
            f"--output {folder} is in use, and export overwrites nothing. "
            "Name a new or empty folder."
        )
