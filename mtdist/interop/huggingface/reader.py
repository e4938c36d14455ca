"""This module reads a pretrained model from a Hugging Face folder, or by its name on the hub.

transformers does the downloading and the loading. It runs no remote code, and unpickles nothing
but tensors.
"""

import os
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from mtdist.checkpoint.file import Checkpoint
from mtdist.checkpoint.file_types import is_hub_name
from mtdist.config.options import Values, build
from mtdist.config.sections.model import ModelConfig
from mtdist.errors import DataError
from mtdist.interop.huggingface.tokenizer_reader import convert_tokenizer
from mtdist.logs import silence_loggers
from mtdist.model.pretrained.spec import (
    AUTO_CLASSES,
    DROPOUT_KEYS,
    OUTPUT_BIAS,
    PretrainedSpec,
    require_library,
)
from mtdist.terminal import are_progress_bars_enabled
from mtdist.text.pretrained.families import FAMILIES
from mtdist.text.pretrained.families.family import Family
from mtdist.text.tokenizer import SIDES, Side

_SUPPORTED = (
    "OPUS-MT, NLLB, M2M100, mBART-50, BART, T5, flan-T5, mT5, MADLAD, Llama, Mistral, Qwen 2 and "
    "3, Gemma 1 and 3 for text alone, and Whisper"
)
# A file may leave these to the library's defaults.
_NEEDED_KEYS = {"vocab_size", "hidden_size", "d_model", "sliding_window", *DROPOUT_KEYS}
_NEEDED_KEYS |= {"max_position_embeddings", "max_source_positions", "max_target_positions"}
_ID_KEYS = ("bos_token_id", "pad_token_id", "eos_token_id", "decoder_start_token_id")
_LIBRARY_LOGGERS = ("transformers", "huggingface_hub", "httpx", "httpx2")  # httpx logs each request
_T5_POSITIONS = 512  # T5 has no limit, but was trained on no more


def read_pretrained(path: Path) -> Checkpoint:
    """Return the model as a checkpoint. One from the hub is downloaded unless it is cached."""
    require_library("transformers")
    import transformers

    name = str(path)
    with quietly(), _explaining_errors(path):
        config, _ = transformers.PreTrainedConfig.get_config_dict(name)
        _require_supported(config, path)
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        family = _find_family(loaded, config["model_type"], path)
        network, report = getattr(transformers, AUTO_CLASSES[family.architecture]).from_pretrained(
            name,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise DataError(f"{path} lacks {len(missing)} weights, such as {missing[0]}.")
        spec = _describe(network, config, path, _read_license(name))
        source, *_, target = (len(module.weight) for module, _ in _list_token_matrices(network))
        tokenizer = convert_tokenizer(
            loaded, family, (source, target), config | spec.generation, path
        )

    weights = {name: parameter.data for name, parameter in network.named_parameters()}
    if (bias := getattr(network, OUTPUT_BIAS, None)) is not None:
        weights[OUTPUT_BIAS] = bias
    options = {name: spec.config[key] for key, name in DROPOUT_KEYS.items() if key in spec.config}
    limits = family.count_max_positions(spec.config) or (_T5_POSITIONS, _T5_POSITIONS)
    options["max_source_positions"], options["max_target_positions"] = limits
    return Checkpoint(build(ModelConfig, options), tokenizer, weights, pretrained=spec)


def _require_supported(config: Values, path: Path) -> None:
    if "auto_map" in config:
        raise DataError(f"{path} needs code of its own to run, and mtdist runs no remote code.")
    model_type = config.get("model_type")
    if any(config.get(key) for key in ("attn_logit_softcapping", "final_logit_softcapping")):
        raise DataError(f"{path} caps its logits, as Gemma 2 does. mtdist reads {_SUPPORTED}.")
    if "quantization_config" in config:
        raise DataError(f"{path} is quantized. Name the model that it was made from.")
    if not any(model_type in family.model_types for family in FAMILIES):
        architecture = (config.get("architectures") or [model_type or "unnamed model"])[0]
        raise DataError(f"{path} is a {architecture}. mtdist reads {_SUPPORTED}.")


def _find_family(loaded: Any, model_type: str, path: Path) -> type[Family]:
    name, tokens = type(loaded).__name__, loaded.get_vocab()
    for family in FAMILIES:
        if family.claims(model_type, name, tokens):
            return family
    raise DataError(f"{path} has a {name}. mtdist reads the tokenizers of {_SUPPORTED}.")


def _list_token_matrices(network: Any) -> list[tuple[Any, Side]]:
    """Return the modules that have a row for each token. The source's come first."""
    encoder = getattr(network.base_model, "encoder", None)
    sources = getattr(encoder, "embed_tokens", None), network.get_input_embeddings()
    targets = network.get_decoder().embed_tokens, network.get_output_embeddings()
    by_side = zip(SIDES, (sources, targets), strict=True)
    return [(module, side) for side, modules in by_side for module in modules if module]


def _describe(network: Any, config: Values, path: Path, license_name: str | None) -> PretrainedSpec:
    stored_names = {parameter: name for name, parameter in network.named_parameters()}
    aliases = network.named_parameters(remove_duplicate=False)
    ties = {name: stored_names[p] for name, p in aliases if name != stored_names[p]}
    sides = {stored_names[module.weight]: side for module, side in _list_token_matrices(network)}

    search = network.generation_config
    ids = {key: i for key in _ID_KEYS if (i := getattr(network.config, key, None)) is not None}
    generation = {k: v for k, v in (ids | search.to_diff_dict()).items() if not k.startswith("_")}
    if network.config.is_encoder_decoder and "decoder_start_token_id" not in generation:
        raise DataError(f"{path} names no decoder_start_token_id in its config.json.")
    # Old models keep their search in config.json, where transformers now refuses it.
    outdated = vars(search).keys() - {*_ID_KEYS, "transformers_version"}
    config = {key: v for key, v in config.items() if key not in outdated and key[0] != "_"}
    config |= {key: v for key, v in vars(network.config).items() if key in _NEEDED_KEYS}
    config = {key: v for key, v in config.items() if key != "torch_dtype"} | {"dtype": "float32"}
    return PretrainedSpec(
        str(path), is_hub_name(path), license_name, config, generation, ties, sides
    )


def _read_license(name: str) -> str | None:
    """Return the licence that the model's card names, if it has one."""
    import huggingface_hub
    import yaml
    from transformers.utils.hub import cached_file

    with suppress(OSError, ValueError, yaml.YAMLError):
        card = cached_file(name, "README.md")
        license_name = ((card and huggingface_hub.metadata_load(card)) or {}).get("license")
        return license_name if isinstance(license_name, str) else None
    return None


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the library's advice, which is for its own users, and bars that no terminal shows."""
    from transformers.utils import logging as library

    # Otherwise the library asks the hub to convert old weights, and downloads them a second time.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    had_bars = library.is_progress_bar_enabled()
    if not are_progress_bars_enabled():
        library.disable_progress_bar()
    try:
        with silence_loggers(*_LIBRARY_LOGGERS), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if had_bars:
            library.enable_progress_bar()


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except DataError:
        raise
    except Exception as error:  # the libraries raise a dozen kinds for a faulty folder
        causes = [error, error.__cause__, error.__context__]
        explanations = {
            errors.GatedRepoError: "it is gated. Accept its terms on the hub, and set HF_TOKEN",
            errors.RepositoryNotFoundError: (
                "there is no such folder, and the hub has no public model of that name"
            ),
            errors.LocalEntryNotFoundError: (
                "the hub cannot be reached or refuses it, and it is not in the cache. Check the "
                "name and the network, or name a folder that holds the model"
            ),
            pickle.UnpicklingError: "its weights are damaged, or hold more than plain tensors",
            SafetensorError: f"its weights are damaged or cut off ({error}). Download them again",
        }
        known = (text for kind, text in explanations.items() if _is_any(causes, kind))
        cause = next(known, str(error).strip().partition("\n")[0].rstrip("."))
        raise DataError(f"Cannot load {path}: {cause}.") from None


def _is_any(errors: list[BaseException | None], kind: type[BaseException]) -> bool:
    return any(isinstance(error, kind) for error in errors)
