"""This module reads and writes a checkpoint as one file. docs/formats.md describes the layout."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from mtdist.checkpoint.container import open_container, write_container
from mtdist.config.options import Values, build, collect_options, flatten
from mtdist.config.sections.model import ModelConfig
from mtdist.errors import DataError
from mtdist.model.factory import build_model
from mtdist.model.pretrained.spec import PretrainedSpec
from mtdist.model.pretrained.surgery import merge_adapters, merge_corrections
from mtdist.model.protocol import TranslationModel
from mtdist.text.tokenizer import LanguagePair, Tokenizer
from mtdist.version import __version__

Tensors = Mapping[str, Tensor]

_MODEL_KIND, _TOKENIZER_KIND, _PRETRAINED_KIND = "native", "dictionary", "transformers"
_OPTIMIZER_STATES = ("exp_avg", "exp_avg_sq", "outer_momentum", "master")


class UnknownFeatureError(DataError):
    """A later version of mtdist stored something that this version would misread."""

    def __init__(self, origin: object, feature: str) -> None:
        super().__init__(
            f"{origin} holds {feature}, which mtdist {__version__} does not know. Upgrade mtdist."
        )


@dataclass(frozen=True)
class Score:
    """A score is the validation result by which checkpoints are ranked."""

    metric: str
    value: float
    higher_is_better: bool
    comparison_key: str
    """The validation data and the settings. Scores are comparable only if their keys are equal."""

    def is_comparable(self, other: "Score") -> bool:
        return replace(self, value=other.value) == other

    @property
    def signed_value(self) -> float:
        """The value, negated if that is needed to make higher mean better."""
        return self.value if self.higher_is_better else -self.value


@dataclass(frozen=True)
class ResumeState:
    """This part of a checkpoint is needed only to resume training."""

    run_id: str
    """The id of the run. It is empty in a checkpoint that a new run is about to start from."""
    options: Values
    train_state: Values
    """The fields of a `TrainState`. A missing field has its value at the start of a run."""
    optimizer: Tensors
    """The moments of the trainable weights, as KIND.NAME. It is empty if they were not saved.
    If the checkpoint's weights are a running average, the kind `master` holds the trained ones."""
    score: Score | None = None
    """The validation score of this checkpoint's weights, if they were validated."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint holds a model, its tokenizer and perhaps the state of its training run."""

    model_config: ModelConfig
    tokenizer: Tokenizer
    weights: Tensors
    """All weights, frozen ones too, by parameter name. A tied matrix is listed once."""
    training: ResumeState | None = None
    pretrained: PretrainedSpec | None = None
    """The description of a transformers model. Its shape then replaces that in `model_config`."""
    base_names: Collection[str] = ()
    """The weights that never change, which a save folder may store once for all checkpoints."""

    def build_model(self) -> TranslationModel:
        """Return the model in evaluation mode. It uses this checkpoint's tensors, not copies."""
        return build_model(self.model_config, self.tokenizer, self.weights, self.pretrained)

    def merge(self) -> "Checkpoint":
        """Return the same model without a run, and with any adapters and corrections merged in."""
        if not (spec := self.pretrained):
            return replace(self, training=None)
        weights = merge_adapters(merge_corrections(spec, self.weights))
        options, merged = replace(self.model_config, lora_rank=0), replace(spec, new_rows=())
        return Checkpoint(options, self.tokenizer, weights, pretrained=merged)


@dataclass(frozen=True)
class CheckpointSummary:
    """A summary holds the facts in a checkpoint's header by which it is compared with others."""

    run_id: str
    stage: int
    """A number that rises whenever the run is restored, reset or given other training data."""
    num_updates: int
    tensors_digest: str
    score: Score | None

    @property
    def recency(self) -> tuple[int, int]:
        """A sort key that is higher for a later checkpoint of the same run."""
        return self.stage, self.num_updates


def write_checkpoint(
    checkpoint: Checkpoint, path: Path, options: Values | None = None, base: Path | None = None
) -> None:
    """Write a checkpoint. For one without a resume state, `options` say how it was trained.

    `base` is a file beside it that holds the result of `select_base`, which is then left out.
    """
    write_container(path, *serialize_checkpoint(checkpoint, options), base)


def select_base(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the tensors that all checkpoints of a LoRA run share."""
    return {f"model.{name}": checkpoint.weights[name] for name in checkpoint.base_names}


def read_checkpoint(
    path: Path, *, for_training: bool = False, with_weights: bool = True
) -> Checkpoint:
    """Read and verify the model and the tokenizer, and with `for_training` the resume state.

    Training copies every tensor at once, so for it they are only mapped from the file.
    """
    with open_container(path) as file:
        manifest, names = file.manifest, file.tensor_names
        if not for_training:
            manifest = manifest | {"run": None}
            names = [name for name in names if not name.startswith("optimizer.")]
        _require_known_layout(manifest, names, path)
        if not with_weights:
            names = [name for name in names if not name.startswith("model.")]
        tensors = {name: file.read_tensor(name, is_mapped=for_training) for name in names}
    return deserialize_checkpoint(manifest, tensors, path)


def verify_checkpoint(path: Path) -> CheckpointSummary:
    """Verify every byte of a run's checkpoint, and of any base that it names."""
    with open_container(path) as file:
        file.verify()
        return _summarize(file.manifest, file.tensors_digest, path)


def read_summary(path: Path) -> CheckpointSummary:
    """Read only the header of a run's checkpoint."""
    with open_container(path) as file:
        return _summarize(file.manifest, file.tensors_digest, path)


def read_training_options(path: Path) -> Values:
    """Read the options of the run that trained the model, from the header alone."""
    with open_container(path) as file:
        return dict(file.manifest["options"])


def read_train_state_values(path: Path) -> Values:
    """Read the training state from the header alone. It is empty if the model has no run."""
    with open_container(path) as file:
        return dict(run["train_state"]) if (run := file.manifest["run"]) else {}


def is_average(path: Path) -> bool:
    """Return whether the file is a checkpoint that belongs to no run, as an average does."""
    try:
        with open_container(path) as file:
            return file.manifest["run"] is None
    except DataError:
        return False


def serialize_checkpoint(
    checkpoint: Checkpoint, options: Values | None = None
) -> tuple[Values, dict[str, Tensor]]:
    """Return the manifest, which JSON can hold, and the tensors that represent a checkpoint."""
    files = {
        name: torch.from_numpy(np.frombuffer(bytearray(content), np.uint8))
        for name, content in checkpoint.tokenizer.to_files().items()
    }
    tensors = _add_prefix("model.", checkpoint.weights) | _add_prefix("tokenizer.", files)
    language_pairs = [list(pair) for pair in checkpoint.tokenizer.language_pairs]
    manifest: Values = {
        "model": {"kind": _MODEL_KIND, "config": flatten(checkpoint.model_config)},
        "tokenizer": {"kind": _TOKENIZER_KIND, "language_pairs": language_pairs},
        "options": options or {},
        "run": None,
    }
    if spec := checkpoint.pretrained:
        manifest["model"] |= {"kind": _PRETRAINED_KIND, "pretrained": asdict(spec)}
        manifest["tokenizer"]["kind"] = _PRETRAINED_KIND
    if state := checkpoint.training:
        tensors |= _add_prefix("optimizer.", state.optimizer)
        score = state.score and asdict(state.score)
        manifest["options"] = state.options
        manifest["run"] = {"id": state.run_id, "train_state": state.train_state, "score": score}
    return manifest, tensors


def deserialize_checkpoint(manifest: Values, tensors: Tensors, origin: object) -> Checkpoint:
    """Invert `serialize_checkpoint`. Error messages name `origin`."""
    weights = _select_prefix("model.", tensors)
    _require_known("weights of type", (w.dtype for w in weights.values()), [torch.float32], origin)
    files = {n: t.numpy().tobytes() for n, t in _select_prefix("tokenizer.", tensors).items()}
    language_pairs = [LanguagePair(*pair) for pair in manifest["tokenizer"]["language_pairs"]]
    tokenizer = Tokenizer.from_files(language_pairs, files, origin)
    _require_known("the tokenizer file", files, tokenizer.to_files(), origin)
    training = None
    if run := manifest["run"]:
        optimizer, score = _select_prefix("optimizer.", tensors), _parse_score(run)
        training = ResumeState(run["id"], manifest["options"], run["train_state"], optimizer, score)
    options, spec = manifest["model"]["config"], _parse_spec(manifest["model"], origin)
    return Checkpoint(build(ModelConfig, options), tokenizer, weights, training, spec)


def _parse_spec(model: Values, origin: object) -> PretrainedSpec | None:
    if model["kind"] != _PRETRAINED_KIND:
        return None
    try:
        return TypeAdapter(PretrainedSpec).validate_python(model["pretrained"])
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"]))
        raise UnknownFeatureError(origin, f"the model field 'pretrained.{name}'") from None


def _require_known_layout(manifest: Values, tensor_names: list[str], path: Path) -> None:
    """Refuse a file that has any part which this version would ignore or misread."""
    model, tokenizer, run = manifest["model"], manifest["tokenizer"], manifest["run"]
    _require_known("a model of kind", [model["kind"]], [_MODEL_KIND, _PRETRAINED_KIND], path)
    _require_known(
        "a tokenizer of kind", [tokenizer["kind"]], [_TOKENIZER_KIND, _PRETRAINED_KIND], path
    )
    _require_known("the section", manifest, ["model", "tokenizer", "options", "run"], path)
    _require_known("the model field", model, ["kind", "config", "pretrained"], path)
    _require_known("the model option", model["config"], collect_options(ModelConfig), path)
    _require_known("the tokenizer field", tokenizer, ["kind", "language_pairs"], path)
    _require_known("the run field", run or {}, ["id", "train_state", "score"], path)
    prefixes = ("model.", "tokenizer.", *(f"optimizer.{kind}." for kind in _OPTIMIZER_STATES))
    if unknown := [name for name in tensor_names if not name.startswith(prefixes)]:
        raise UnknownFeatureError(path, f"the tensor '{unknown[0]}'")


def _require_known(
    description: str, found: Iterable[object], known: Iterable[object], origin: object
) -> None:
    if unknown := set(found) - set(known):
        raise UnknownFeatureError(origin, f"{description} '{min(map(str, unknown))}'")


def _summarize(manifest: Values, tensors_digest: str, path: Path) -> CheckpointSummary:
    if not (run := manifest["run"]):
        raise DataError(f"{path} holds a model, but no training state to resume from.")
    stage, num_updates = run["train_state"]["stage"], run["train_state"]["num_updates"]
    return CheckpointSummary(run["id"], stage, num_updates, tensors_digest, _parse_score(run))


def _parse_score(run: Values) -> Score | None:
    return Score(**run["score"]) if run["score"] else None


def _add_prefix(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _select_prefix(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    """Return the tensors whose names begin with `prefix`, named without it."""
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
