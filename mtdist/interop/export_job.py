"""This module defines the input that the writers of all export formats share."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mtdist.checkpoint.file import Checkpoint
from mtdist.config.commands.export import ExportConfig
from mtdist.config.sections.model import StackShape
from mtdist.interop.fairseq.weights import find_tied_copies
from mtdist.model.native.packing import FIRST_POSITION
from mtdist.model.native.transformer import SinusoidalPositions
from mtdist.text.directions import list_language_tags
from mtdist.text.native_tokenizer import NativeTokenizer

BEAM = 5
_MAX_OUTPUT_TOKENS = 200


@dataclass(frozen=True)
class ExportJob:
    """A job holds the checkpoint to export, the options, and the folder for the result."""

    config: ExportConfig
    checkpoint: Checkpoint
    tokenizer: NativeTokenizer
    """The checkpoint's tokenizer, with every step that raw text needs."""
    staging: Path
    """The folder to write to. Its files are moved to `config.output` at the end."""

    @property
    def stacks(self) -> dict[str, StackShape]:
        """The shapes of the encoder and the decoder, by their names in the weights."""
        model = self.checkpoint.model_config
        return {"encoder": model.encoder, "decoder": model.decoder}

    @property
    def max_output_tokens(self) -> int:
        """The length limit of mtdist's search by default, without the end-of-sentence token."""
        return min(_MAX_OUTPUT_TOKENS, self.checkpoint.model_config.max_target_positions - 1)

    @property
    def language_tags(self) -> dict[str, str]:
        """The symbol that asks for each target language, if the model has several."""
        return list_language_tags(self.tokenizer.language_pairs)

    def untie_weights(self) -> dict[str, Tensor]:
        """Return the weights, with a tied matrix under each of its names."""
        weights = self.checkpoint.weights
        copies = find_tied_copies(self.checkpoint.model_config)
        return {**weights, **{copy: weights[first] for copy, first in copies.items()}}

    def build_position_table(self, stack: str) -> Tensor:
        """Return the position embeddings from a sentence's first token on, [positions, width]."""
        shape = self.stacks[stack]
        if self.checkpoint.model_config.no_token_positional_embeddings:
            return torch.zeros(shape.max_positions, shape.width)
        if shape.learned_positions:
            return self.checkpoint.weights[f"{stack}.embed_positions.weight"][FIRST_POSITION:]
        sinusoids = SinusoidalPositions(FIRST_POSITION + shape.max_positions, shape.width)
        return sinusoids.table[FIRST_POSITION:]
