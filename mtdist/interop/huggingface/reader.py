"""This module reads a pretrained model from a Hugging Face folder, or by its name on the hub.

transformers does the downloading and the loading. It runs no remote code, and unpickles nothing
but tensors.
"""

import os
import pickle
import tempfile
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
from mtdist.logs import silence_loggers
from mtdist.model.pretrained.spec import (
    DROPOUT_KEYS,
    OUTPUT_BIAS,
    PretrainedSpec,
    require_library,
)
from mtdist.terminal import are_progress_bars_enabled
from mtdist.text.pretrained.families import FAMILIES
from mtdist.text.pretrained.json_vocabulary import TOKENIZER_FILE
from mtdist.text.pretrained.tokenizer import Description, PretrainedTokenizer, open_vocabulary
from mtdist.text.tokenizer import LanguagePair, Side

DIRECTIONS_KEY = "language_pairs"
"""Exports list their directions under this key of `tokenizer_config.json`."""

# Blenderbot's class holds some of mtdist's own exports.
_MODEL_TYPES = ("marian", "m2m_100", "mbart", "bart", "t5", "mt5", "blenderbot")
_SUPPORTED = "OPUS-MT, NLLB, M2M100, mBART-50, BART, T5, flan-T5, mT5 and MADLAD"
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
        family = _find_family(loaded, path)
        network, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            name,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise DataError(f"{path} lacks {len(missing)} weights, such as {missing[0]}.")
        tokenizer = _convert_tokenizer(loaded, family, network, config, path)
        spec = _describe(network, config, path, _read_license(name))

    weights = {name: parameter.data for name, parameter in network.named_parameters()}
    if (bias := getattr(network, OUTPUT_BIAS, None)) is not None:
        weights[OUTPUT_BIAS] = bias
    options = {name: spec.config[key] for key, name in DROPOUT_KEYS.items() if key in spec.config}
    for side in ("source", "target"):
        options[f"max_{side}_positions"] = spec.max_positions or _T5_POSITIONS
    return Checkpoint(build(ModelConfig, options), tokenizer, weights, pretrained=spec)


def _require_supported(config: Values, path: Path) -> None:
    if "auto_map" in config:
        raise DataError(f"{path} needs code of its own to run, and mtdist runs no remote code.")
    if (model_type := config.get("model_type")) not in _MODEL_TYPES:
        architecture = (config.get("architectures") or [model_type or "unnamed model"])[0]
        raise DataError(f"{path} is a {architecture}. mtdist reads {_SUPPORTED}.")


def _find_family(loaded: Any, path: Path) -> Any:
    name, tokens = type(loaded).__name__, loaded.get_vocab()
    for family in FAMILIES:
        if family.claims(name, tokens):
            return family
    raise DataError(f"{path} has a {name}. mtdist reads the tokenizers of {_SUPPORTED}.")


def _convert_tokenizer(
    loaded: Any, family: Any, network: Any, config: Values, path: Path
) -> PretrainedTokenizer:
    settings = dict(loaded.init_kwargs)
    with tempfile.TemporaryDirectory() as folder:
        loaded.save_pretrained(folder)
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}
    ids = loaded.get_vocab() | getattr(loaded, "lang_token_to_id", {})  # M2M100 omits its tags
    added = loaded.added_tokens_decoder.values()
    special = {*loaded.all_special_tokens, *family.find_tags(ids).values()}
    special |= {token.content for token in added if token.special}
    if TOKENIZER_FILE not in files and (words := {t.content for t in added} - special):
        raise DataError(f"{path} has added words, such as {min(words)}, which mtdist cannot read.")

    rows = len(network.get_encoder().embed_tokens.weight), len(network.lm_head.weight)
    highest = max((index for token, index in ids.items() if token not in special), default=0)
    # Without its files, transformers makes a tokenizer that holds only the special tokens.
    if highest >= rows[0] or len(ids) - len(special) < 2:
        raise DataError(f"{path} lacks its tokenizer's files, or has those of another model.")
    eos, stated = loaded.eos_token, family.read_directions(config, settings, ids)
    description = Description(
        family.name,
        rows,
        roles=(loaded.bos_token or eos, loaded.pad_token, eos, loaded.unk_token),
        special=tuple(sorted(special, key=ids.__getitem__)),
        stated_directions=tuple(stated),
    )
    listed = [LanguagePair(*pair) for pair in settings.get(DIRECTIONS_KEY, ())]
    pairs = tuple(listed or filter(all, stated))
    return PretrainedTokenizer(description, open_vocabulary(files, description.special), pairs)


def _describe(network: Any, config: Values, path: Path, license_name: str | None) -> PretrainedSpec:
    stored_names = {parameter: name for name, parameter in network.named_parameters()}
    aliases = network.named_parameters(remove_duplicate=False)
    ties = {name: stored_names[p] for name, p in aliases if name != stored_names[p]}
    source_matrices = network.get_input_embeddings(), network.get_encoder().embed_tokens
    target_matrices = network.get_decoder().embed_tokens, network.lm_head
    sides: dict[str, Side] = {stored_names[m.weight]: "source" for m in source_matrices}
    sides |= {stored_names[module.weight]: "target" for module in target_matrices}

    search = network.generation_config
    ids = {key: i for key in _ID_KEYS if (i := getattr(network.config, key, None)) is not None}
    generation = {k: v for k, v in (ids | search.to_diff_dict()).items() if not k.startswith("_")}
    if "decoder_start_token_id" not in generation:
        raise DataError(f"{path} names no decoder_start_token_id in its config.json.")
    # Old models keep their search in config.json, where transformers now refuses it.
    outdated = vars(search).keys() - {*_ID_KEYS, "transformers_version"}
    config = {key: v for key, v in config.items() if key not in outdated and key[0] != "_"}
    # A file may leave these to the library's defaults.
    needed = {"vocab_size", "max_position_embeddings", *DROPOUT_KEYS}
    config |= {key: v for key, v in vars(network.config).items() if key in needed}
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
