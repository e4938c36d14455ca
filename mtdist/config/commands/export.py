"""This module declares the options of `mtdist export`."""

from typing import Annotated, Literal

from mtdist.config.options import Flag, omit, section, vary
from mtdist.config.sections.checkpoints import CheckpointPathConfig
from mtdist.config.sections.data import DataConfig
from mtdist.config.sections.prompt import PromptConfig
from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.config.value_types import UserPath
from mtdist.errors import ConfigError


@vary("path", positional=True)
@omit("task", "bpe_separator", "remove_bpe")
@section
class ExportConfig(DataConfig, CheckpointPathConfig):
    """Convert a checkpoint, with its tokenizer, for CTranslate2, Hugging Face, PEFT or fairseq."""

    to: Literal["ctranslate2", "huggingface", "peft", "fairseq"]
    """The library that will load the model. peft writes only the adapters of a LoRA run."""
    output: Annotated[UserPath, Flag(aliases=("-o",))]
    """The folder to write. It must be new or empty."""
    quantization: Literal["int8", "int8_float16", "float16", "float32"] = "float32"
    """The number format of the weights, for CTranslate2. int8 makes them a quarter of the size."""
    tokenizer: TokenizerConfig
    prompting: PromptConfig

    def __post_init__(self) -> None:
        if self.quantization != "float32" and self.to != "ctranslate2":
            raise ConfigError(f"--quantization {self.quantization} needs --to ctranslate2.")
