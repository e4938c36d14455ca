"""This module converts a fairseq checkpoint into a `Checkpoint`, or says why it cannot."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from mtdist.checkpoint.container import DamagedCheckpointError
from mtdist.checkpoint.file import Checkpoint, ResumeState, Tensors
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values, build, flatten
from mtdist.config.sections.model import ModelConfig
from mtdist.errors import ConfigError, DataError
from mtdist.interop.fairseq.dictionaries import DictionaryClues, Languages
from mtdist.interop.fairseq.flags import (
    DIRECTIONS_FLAG,
    convert_model_flags,
    convert_training_flags,
    find_unsupported_feature,
    read_flags,
)
from mtdist.interop.fairseq.shapes import compute_expected_shapes
from mtdist.interop.fairseq.training_state import (
    FairseqProgress,
    ScoreMaker,
    convert_progress,
    read_adam_moments,
    read_progress,
)
from mtdist.interop.fairseq.unpickling import unpickle
from mtdist.interop.fairseq.weights import (
    SOURCE_EMBEDDINGS,
    TARGET_EMBEDDINGS,
    convert_to_our_names,
    find_tied_copies,
    select_trained_parameters,
)
from mtdist.model.native.packing import FIRST_POSITION
from mtdist.text.tokenizer import LanguagePair, Tokenizer

logger = logging.getLogger(__name__)

_FEATURES_BY_WEIGHT = {
    "decoder.project_in_dim.weight": "embeddings of another width (project_in_dim)",
    "decoder.project_out_dim.weight": "an output layer of another width (--decoder-output-dim)",
}


class FairseqFile:
    """This class reads a checkpoint of fairseq's plain transformer, and refuses other models."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved = unpickle(path)
        with self._expect_fairseq_layout():
            self._flags = read_flags(self._saved)
            self._state_dict: Tensors = dict(self._saved["model"])
            self._require_transformer()
            self.model_config = self._read_model_config()
            self._clues = DictionaryClues(
                path,
                (self._flags.get("source_lang"), self._flags.get("target_lang")),
                (
                    len(self._state_dict[SOURCE_EMBEDDINGS]),
                    len(self._state_dict[TARGET_EMBEDDINGS]),
                ),
                joined=self.model_config.share_all_embeddings,
            )

    def to_checkpoint(
        self, tokenizer: Tokenizer | None, folder: Path, languages: Languages = (None, None)
    ) -> Checkpoint:
        """Return the model with `tokenizer`, or else with the dictionaries in `folder`."""
        weights = self._read_weights()
        if directions := self._exported_directions:
            own = self._clues.load_tokenizer(self._path.parent, (None, None))
            self._clues.require_fit(own)
            return Checkpoint(self.model_config, own.with_languages(directions), weights)
        tokenizer = tokenizer or self._clues.load_tokenizer(folder, languages)
        self._clues.require_fit(tokenizer)
        return Checkpoint(self.model_config, tokenizer, weights)

    def to_resumable_checkpoint(
        self,
        config: TrainConfig,
        tokenizer: Tokenizer,
        make_score: ScoreMaker | None,
        with_optimizer: bool,
    ) -> Checkpoint:
        """Return the model with a resume state, from which the run of `config` can continue.

        The result has `tokenizer` under the file's own language codes, which the caller checks.
        """
        weights = self._read_weights()
        replace(self._clues, languages=(None, None)).require_fit(tokenizer)
        codes = zip(self._clues.languages, tokenizer.language_pairs[0], strict=True)
        language_pair = LanguagePair(*(stored or given for stored, given in codes))
        moments = self._read_moments() if with_optimizer else {}
        if moments and config.optimization.average_decay and (average := self._read_average()):
            moments = {**moments, **{f"master.{name}": w for name, w in weights.items()}}
            weights = average
        options = self.training_options
        state = convert_progress(self.read_progress(), options, self._path, config, make_score)
        training = ResumeState("", options if moments else {}, state, moments)
        tokenizer = tokenizer.with_languages(self._exported_directions or [language_pair])
        return Checkpoint(self.model_config, tokenizer, weights, training)

    def find_dictionary_folder(self, named: Path | None, languages: Languages) -> Path:
        """Look for dictionaries in `named`, beside the file, then in its training data-bin."""
        trained_on = Path(str(self._flags.get("data", self._path.parent)).partition(":")[0])
        folders = [*filter(None, [named]), self._path.parent, trained_on]
        found = next((f for f in folders if self._clues.has_dictionaries(f, languages)), folders[0])
        if found != folders[0]:
            logger.warning("taking the dictionaries of %s from %s", self._path, found)
        return found

    def read_progress(self) -> FairseqProgress:
        with self._expect_fairseq_layout():
            return read_progress(self._saved)

    @property
    def training_options(self) -> Values:
        """The flags of the run that saved the file, as mtdist's options."""
        return convert_training_flags(self._flags) | flatten(self.model_config)

    @property
    def _exported_directions(self) -> list[LanguagePair]:
        """The directions of a model that has several, if mtdist exported it."""
        with self._expect_fairseq_layout():
            return [LanguagePair(*pair) for pair in self._flags.get(DIRECTIONS_FLAG, ())]

    @property
    def _arch(self) -> str:
        return str(self._flags.get("arch", "transformer"))

    @property
    def _trained_parameters(self) -> Tensors:
        return select_trained_parameters(self._state_dict, self.model_config)

    def _require_transformer(self) -> None:
        if (task := self._flags.get("task", "translation")) != "translation":
            raise self._make_unsupported_error(f"--task {task}")
        if not any(name.startswith("encoder.layers.0.self_attn.") for name in self._state_dict):
            raise self._make_unsupported_error(f"--arch {self._arch}")
        if feature := find_unsupported_feature(self._flags):
            raise self._make_unsupported_error(feature)
        for name, feature in _FEATURES_BY_WEIGHT.items():
            if name in self._state_dict:
                raise self._make_unsupported_error(feature)

    def _read_model_config(self) -> ModelConfig:
        values = convert_model_flags(self._flags)
        for stack, side in (("encoder", "source"), ("decoder", "target")):
            # Early versions made the table of positions smaller than the flag says.
            if (table := self._state_dict.get(f"{stack}.embed_positions.weight")) is not None:
                values[f"max_{side}_positions"] = len(table) - FIRST_POSITION
        try:
            config = build(ModelConfig, values)
        except ConfigError as error:
            raise DataError(
                f"{self._path} holds a model that mtdist cannot build: {error}"
            ) from None
        for stack, shape in (("encoder", config.encoder), ("decoder", config.decoder)):
            if shape.pre_norm and f"{stack}.layer_norm.weight" not in self._state_dict:
                raise self._make_unsupported_error(
                    f"a pre-norm {stack} with no norm after its last layer"
                )
            if f"{stack}.layers.{shape.layers - 1}.fc1.weight" not in self._state_dict:
                raise self._make_mismatch_error(f"it has fewer than {shape.layers} {stack} layers")
        return config

    def _require_tied_weights_equal(self) -> None:
        for copy, first in find_tied_copies(self.model_config).items():
            pair = self._state_dict.get(copy, self._state_dict[first]), self._state_dict[first]
            if not (torch.equal(*pair) or pair[1].isnan().any()):
                raise self._make_mismatch_error(f"{copy} should be tied to {first}, but differs")

    def _require_expected_shapes(self, weights: Tensors) -> None:
        shapes = compute_expected_shapes(self.model_config, *self._clues.sizes)
        if unknown := [name for name in weights if name not in shapes]:
            raise self._make_unsupported_error(
                f"weights such as {unknown[0]} (--arch {self._arch})"
            )
        for name, shape in shapes.items():
            if name not in weights:
                raise self._make_mismatch_error(f"it lacks {name}")
            if (found := list(weights[name].shape)) != shape:
                raise self._make_mismatch_error(f"{name} has the shape {found}, not {shape}")

    def _read_weights(self) -> Tensors:
        """Return the weights under our names, after checking them against the flags."""
        with self._expect_fairseq_layout():
            weights = convert_to_our_names(self._trained_parameters)
            self._require_tied_weights_equal()
        self._require_expected_shapes(weights)
        if self._arch != self.model_config.arch:
            logger.info("%s has --arch %s, read as a plain transformer", self._path, self._arch)
        return weights

    def _read_average(self) -> Tensors:
        """Return the average that --store-ema has kept, or nothing."""
        with self._expect_fairseq_layout():
            stored = self._saved["extra_state"].get("ema") or {}
            average = convert_to_our_names(select_trained_parameters(stored, self.model_config))
        if average:
            self._require_expected_shapes(average)
        return average

    def _read_moments(self) -> Tensors:
        if self._flags.get("encoder_layerdrop") or self._flags.get("decoder_layerdrop"):
            logger.warning("%s was trained with LayerDrop, but mtdist drops no layers", self._path)
        with self._expect_fairseq_layout():
            return read_adam_moments(self._saved, self._flags, self._trained_parameters, self._path)

    @contextmanager
    def _expect_fairseq_layout(self) -> Iterator[None]:
        """Report a wrong type or a missing key as damage, since a pickle can hold anything."""
        try:
            yield
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            detail = f"torch saved it, but not as fairseq does ({type(error).__name__}: {error})"
            raise DamagedCheckpointError(self._path, detail) from None

    def _make_unsupported_error(self, feature: str) -> DataError:
        return DataError(
            f"{self._path} uses {feature}, which mtdist does not have.\n"
            "mtdist reads fairseq's plain transformer, trained with --task translation."
        )

    def _make_mismatch_error(self, detail: str) -> DataError:
        return DataError(
            f"{self._path} does not hold the transformer that its flags describe: {detail}."
        )
