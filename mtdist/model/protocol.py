"""This module defines all that training and decoding know about a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mtdist.config.sections.optimization import ModelPart
from mtdist.errors import ConfigError
from mtdist.model.cross_entropy import Loss
from mtdist.text.tokenizer import SpecialIds

IdLists = Sequence[NDArray[np.int64]] | Sequence[list[int]]
"""These are sentences as token ids. Each sentence ends with the end-of-sentence id."""
Sources = Sequence[Any]
"""These are sources as a corpus gives them: `IdLists` for text, and clips for speech."""


class TranslationModel(nn.Module, ABC):
    """This class is the interface of every model. A model computes in the dtype of its parameters.

    Batches and decoding caches have whatever type the model chooses. Callers only pass them back.
    """

    special_ids: SpecialIds
    decoder_start_id: int
    """The token that the decoder reads before it has written anything."""
    max_source_positions: int
    max_target_positions: int
    is_pretrained = False
    """Whether this is a transformers model, which can take adapters."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def named_weights(self) -> dict[str, nn.Parameter]:
        """Return the parameters by the names that checkpoints store. A tied one is listed once."""
        return dict(self.named_parameters())

    @abstractmethod
    def make_batch(
        self, sources: Sources, targets: IdLists, device: torch.device, word_dropout: float = 0.0
    ) -> Any:
        """Turn sentence pairs into the input of `forward`, on `device`.

        The targets may be given twice over, for R-Drop. Both copies then read one encoder pass.

        Random numbers, here and in `forward`, must come from the device's default generator,
        which the training step seeds for each pass.
        """

    @abstractmethod
    def forward(
        self,
        batch: Any,
        label_smoothing: float = 0.0,
        gradient_scale: float = 1.0,
        rdrop_alpha: float = 0.0,
    ) -> Loss:
        """Return the loss, summed over the target tokens. See `compute_output_loss`."""

    @abstractmethod
    def layers(self) -> list[nn.Module]:
        """Return the modules that are sharded, compiled and checkpointed one at a time.

        Layers share no weights. A parameter may go unused in a pass, but sharded ranks exchange
        weights layer by layer, so on all of them the loss must depend on the same layers.
        """

    @abstractmethod
    def list_dynamic_dimensions(self, *layer_inputs: Any) -> list[tuple[Tensor, int]]:
        """Return each tensor and dimension among a layer's inputs whose size varies by batch."""

    @abstractmethod
    def parts(self) -> Mapping[ModelPart, list[nn.Module]]:
        """Return the modules of each part that can be frozen. Parts may overlap."""

    def freeze(self, parts: Iterable[ModelPart]) -> None:
        """Stop training these parts, including any weights that they share with other parts."""
        for part in parts:
            if part not in self.parts():
                choices = ", ".join(self.parts())
                raise ConfigError(f"--freeze {part} does not suit this model. It takes {choices}.")
            for module in self.parts()[part]:
                module.requires_grad_(False)

    def count_fused_matrices(self, name: str) -> int:
        """Return how many projections the named weight stacks along its rows, for Muon."""
        return 1

    @abstractmethod
    def start_decoding(self, sources: Sources) -> Any:
        """Encode the sources, and return a cache with one empty hypothesis for each."""

    @abstractmethod
    def decode_step(self, tokens: Tensor, cache: Any) -> Tensor:
        """Append `tokens`, one for each hypothesis, to the cache, and predict the next token.

        The result is [hypotheses, vocabulary] of fp32 log probabilities, and may be overwritten.
        """

    @abstractmethod
    def reorder_cache(self, cache: Any, hypotheses: Tensor, sentences: Tensor | None) -> None:
        """Keep the hypotheses at these indices, which may repeat.

        Every sentence keeps equally many hypotheses, next to each other. If some sentences have
        finished, `sentences` holds the indices of the others.
        """

    @abstractmethod
    def score_targets(self, sources: Sources, targets: IdLists) -> Tensor:
        """Return the fp32 log probability of every target token, as [target tokens]."""
