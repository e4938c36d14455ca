"""This module loads the checkpoints that --path names, as an ensemble on one device."""

from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mtdist.config.sections.data import DataBinConfig, DataConfig
from mtdist.config.sections.device import DeviceConfig
from mtdist.config.sections.tokenizer import TokenizerConfig
from mtdist.data.databin.reader import DataBin
from mtdist.decoding.ensemble import Ensemble
from mtdist.interop.loading import load_checkpoint, load_with_data
from mtdist.model.cpu.threads import shorten_spinning_after_import
from mtdist.model.device import DTYPES, pick_device
from mtdist.text.subword_search import BPE_PATTERNS, SENTENCEPIECE_PATTERNS
from mtdist.text.tokenizer import Tokenizer

_COMPANION_PATTERNS = (
    *("dict*.txt", *SENTENCEPIECE_PATTERNS, *BPE_PATTERNS),
    *("config*.yaml", "metrics*.jsonl", "base.*.safetensors"),
)


class LoadedModels(NamedTuple):
    """This tuple holds an ensemble that is ready to decode, and its models' shared tokenizer."""

    ensemble: Ensemble
    tokenizer: Tokenizer
    data_bin: DataBin | None
    """The data-bin that the user named, if any. Its dictionaries fit the models."""


def load_models(path: Path, data_config: DataConfig, device_config: DeviceConfig) -> LoadedModels:
    """Load the checkpoint at `path`, or several whose paths are joined with colons."""
    first, *others = _split_at_colons(path)
    checkpoint, data_bin = load_with_data(
        first, data_config.data, data_config.source_lang, data_config.target_lang
    )
    tokenizer = checkpoint.tokenizer
    dtype = DTYPES[device_config.inference_precision]
    device = pick_device(device_config)
    if device.type == "cpu":
        shorten_spinning_after_import()
    checkpoints = chain(
        [checkpoint.merge()], (load_checkpoint(p, tokenizer).merge() for p in others)
    )
    del checkpoint  # which frees the weights from before the merge
    models = [each.build_model().to(device, dtype) for each in checkpoints]
    return LoadedModels(Ensemble(models), tokenizer, data_bin)


def read_model_tokenizer(path: Path, data_config: DataConfig) -> Tokenizer:
    """Return the tokenizer that `load_models` would, after the same checks but with no weights."""
    first, *others = _split_at_colons(path)
    languages = data_config.source_lang, data_config.target_lang
    checkpoint, _ = load_with_data(first, data_config.data, *languages, with_weights=False)
    for other in others:
        load_checkpoint(other, checkpoint.tokenizer, with_weights=False)
    return checkpoint.tokenizer


def list_model_folders(path: Path, data: Path | None) -> list[Path]:
    """Return the folders that may hold a model's dictionaries and its subword model."""
    data_folders = DataBinConfig(data=data).shards if data else []
    return [*data_folders, *(checkpoint.parent for checkpoint in _split_at_colons(path))]


def list_model_files(path: Path, data: Path | None, config: TokenizerConfig) -> list[Path]:
    """Return the files that decoding may read, and those that the checkpoints' runs keep."""
    companions = (
        file
        for folder in list_model_folders(path, data)
        for pattern in _COMPANION_PATTERNS
        for file in folder.glob(pattern)
    )
    named = _split_at_colons(path)
    pretrained = (file for folder in named if folder.is_dir() for file in folder.iterdir())
    return [*named, *pretrained, *(config.spm_model or config.bpe_codes or ()), *companions]


def _split_at_colons(path: Path) -> list[Path]:
    parts = [Path(part).expanduser() for part in str(path).split(":") if part]
    return parts if parts and not path.exists() else [path]  # a file's own name may hold one
