"""This module describes a pretrained model, apart from its weights and its tokenizer."""

import importlib.metadata
from dataclasses import dataclass

from pydantic import ConfigDict

from mtdist.config.options import Values
from mtdist.errors import ConfigError
from mtdist.text.pretrained.families.family import Architecture
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer
from mtdist.text.tokenizer import Side

LORA_ALPHA = 32
"""Adapters are scaled by this over their rank, so one learning rate suits any rank."""
OUTPUT_BIAS, NEW_ROWS_PREFIX = "final_logits_bias", "new_rows."

DROPOUT_KEYS = {
    "dropout": "dropout",
    "dropout_rate": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
}
"""The option of mtdist that sets each of these keys of a `config.json`."""

AUTO_CLASSES: dict[Architecture, str] = {
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "decoder-only": "AutoModelForCausalLM",
    "speech": "AutoModelForSpeechSeq2Seq",
}
"""The class of transformers that builds each kind of network."""

_OLDEST_VERSIONS = {"transformers": (5, 27), "peft": (0, 22)}


@dataclass(frozen=True)
class PretrainedSpec:
    """A spec holds what is needed to build a pretrained model again, and to write it back.

    Checkpoints store it by its field names. Weights have their names in transformers and PEFT.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")

    name: str
    """The base model's name on the hub, or its folder as the user typed it."""
    is_from_hub: bool
    license: str | None
    config: Values
    """The content of `config.json`, without any settings for the search."""
    generation: Values
    """The content of `generation_config.json`."""
    ties: dict[str, str]
    """The name under which a tied matrix is stored, for each of its other names."""
    token_matrices: dict[str, Side]
    """The stored matrices that have a row for each token, with the side of those tokens."""
    new_rows: tuple[int, ...] = ()
    """The ids of tokens that this run has added. Each of `token_matrices` has a trainable
    correction for their rows, so that they learn even if the matrix is frozen."""
    runs: int = 0
    """The number of runs that have fine-tuned the base model, each from the result of the last."""

    def list_banned_ids(self, tokenizer: PretrainedTokenizer) -> list[int]:
        """Return the tokens that a search must not write.

        The base's own list counts only until it is fine-tuned, since a corpus may need them.
        """
        own = () if self.runs else self.generation.get("suppress_tokens") or ()
        banned = {*own, *tokenizer.family.list_banned_ids()}
        return sorted(index for index in banned if 0 <= index < tokenizer.target_size)

    def list_options(self) -> list[str]:
        """Return the names of the model options that apply to this model."""
        dropouts = [option for key, option in DROPOUT_KEYS.items() if key in self.config]
        return [*dropouts, "max_source_positions", "max_target_positions", "lora_rank"]


def require_library(name: str) -> None:
    """Refuse to go on without a recent transformers or PEFT."""
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        version = "0.0"
    if tuple(map(int, version.split(".")[:2])) < (oldest := _OLDEST_VERSIONS[name]):
        wanted = f"{name}>={'.'.join(map(str, oldest))}"
        raise ConfigError(f"This needs a package that mtdist lacks: pip install '{wanted}'")
