"""This module runs `mtdist export`, which writes a model, its tokenizer and an example."""

import logging
import os
from pathlib import Path
from typing import Any

from mtdist.config.commands.export import ExportConfig
from mtdist.config.parsing.resolve import resolve
from mtdist.data.privacy import keep_private
from mtdist.errors import ConfigError
from mtdist.files import PARTIAL_SUFFIX, staged_folder
from mtdist.interop.ctranslate2 import write_ctranslate2
from mtdist.interop.export_job import ExportJob
from mtdist.interop.export_tokenizer import complete_tokenizer
from mtdist.interop.fairseq.writer import write_fairseq
from mtdist.interop.huggingface.writer import write_huggingface
from mtdist.interop.loading import load_with_data
from mtdist.text.native_tokenizer import as_native

logger = logging.getLogger(__name__)

_WRITERS = {
    "ctranslate2": write_ctranslate2,
    "huggingface": write_huggingface,
    "fairseq": write_fairseq,
}


def export(
    checkpoint: str | os.PathLike[str], *, to: str, output: str | os.PathLike[str], **options: Any
) -> Path:
    """Convert a checkpoint for "ctranslate2", "huggingface" or "fairseq", and return `output`.

    `options` are the flags of `mtdist export`: `export(path, to=..., output=..., data="data-bin")`.
    The folder's README.md shows how to translate with it.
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
    tokenizer = complete_tokenizer(as_native(checkpoint.tokenizer), config.tokenizer, folders)
    is_new = not config.output.exists()
    with staged_folder(config.output) as staging:
        usage = _WRITERS[config.to](ExportJob(config, checkpoint, tokenizer, staging))
        (staging / "README.md").write_text(usage.as_readme(tokenizer.language_pairs), "utf-8")
        keep_private(staging, config.output, [config.path], is_new=is_new)
    logger.info("wrote %s; its README.md holds these lines too", config.output)
    return usage.as_script()


def _require_unused(folder: Path) -> None:
    # An export that was killed leaves its hidden staging folder, and nothing else.
    if folder.exists() and (
        not folder.is_dir() or any(file.suffix != PARTIAL_SUFFIX for file in folder.iterdir())
    ):
        raise ConfigError(
            f"--output {folder} is in use, and export overwrites nothing. "
            "Name a new or empty folder."
        )
