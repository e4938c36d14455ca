"""This module packs sentences into rows, one for each token.

A CPU is bound by arithmetic, so it gets no padding between the sentences. A GPU is bound by the
number of operations, so it gets rows that already form the padded grid that its attention takes.
All indices are built on the host, which never asks the device for a size and never waits for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtdist.model.cpu.attention import Spans
from mtdist.model.loss import ROW_MULTIPLE
from mtdist.model.protocol import IdLists
from mtdist.text.dictionary import EOS, PAD, UNK

FIRST_POSITION = PAD + 1  # fairseq numbers positions from here


@dataclass(frozen=True)  # not a NamedTuple, whose every field torch.compile would inspect
class Packed:
    """This class holds sentences as rows, and converts between the rows and a padded grid."""

    spans: Spans | None
    """The rows of each sentence, or None if the rows are the grid."""
    tokens: Tensor
    """The id in each row."""
    positions: Tensor
    """The position of each row's token in its sentence."""
    is_token: Tensor
    """The grid as [sentences, length], with 1 at each token and 0 at padding."""
    token_cells: Tensor
    """Each token's cell of the flattened grid, padded to a multiple of `ROW_MULTIPLE`."""
    cell_rows: Tensor | None = None
    """The row that each cell of the grid shows, or None if the rows are the grid."""
    padding_bias: Tensor | None = None
    """For sources: what attention adds to its scores, which is the logarithm of `is_token`."""

    def list_dynamic_dimensions(self) -> list[tuple[Tensor, int]]:
        """Return the dimensions that a layer reads and whose sizes vary by batch."""
        grids = [x for x in (self.is_token, self.padding_bias) if x is not None]
        indices = [] if self.cell_rows is None else [self.token_cells, self.cell_rows]
        return [(x, 0) for x in grids + indices] + [(x, 1) for x in grids]

    def to_grid(self, rows: Tensor) -> Tensor:
        """Turn [rows, width] into [sentences, length, width]. Padding holds any finite values."""
        cells = rows if self.cell_rows is None else rows.index_select(0, self.cell_rows)
        return cells.view(*self.is_token.shape, -1)

    def to_rows(self, grid: Tensor) -> Tensor:
        """Turn [sentences, length, width] into [rows, width]."""
        cells = grid.flatten(0, 1)
        return cells if self.cell_rows is None else cells.index_select(0, self.token_cells)

    def repeat(self, rows: Tensor) -> Tensor:
        """Return the rows that these sentences would have if they were packed twice over."""
        if not self.spans:
            return torch.cat([rows, rows])
        own = rows[: self.spans.end]
        return torch.cat([own, own, rows.new_zeros(-2 * len(own) % ROW_MULTIPLE, rows.size(1))])

    def select_tokens(self, rows: Tensor) -> Tensor:
        """Return the rows of the tokens, and then others up to a multiple of `ROW_MULTIPLE`."""
        return rows.index_select(0, self.token_cells) if self.cell_rows is None else rows


@dataclass(frozen=True)
class Batch:
    """A batch holds sentence pairs, packed for training or scoring."""

    source: Packed
    decoder_input: Packed
    """Each target with its end-of-sentence id moved to the front."""
    target: Tensor
    """The ids that the decoder should predict, as [target tokens]."""
    repeated_source: Packed | None = None
    """The sources twice over, if the targets are so and the encoder reads each source once."""

    def drop_words(self, probability: float) -> None:
        """Replace random input words by <unk>, in place. `target` does not change."""
        for tokens in (self.source.tokens, self.decoder_input.tokens) if probability else ():
            is_drawn = torch.rand(len(tokens), device=tokens.device) < probability
            tokens.masked_fill_(is_drawn & (tokens > UNK), UNK)


def pack(sources: IdLists, device: torch.device, dtype: torch.dtype = torch.float32) -> Packed:
    """Pack sources for a model that computes on `device` in `dtype`."""
    arrays, spans = _lay_out(np.concatenate(sources), _count_tokens(sources), device)
    return _add_padding_bias(Packed(spans, *_to_device(arrays, device)), dtype)


def pack_pairs(
    sources: IdLists, targets: IdLists, device: torch.device, dtype: torch.dtype = torch.float32
) -> Batch:
    """Pack sentence pairs for a model that computes on `device` in `dtype`."""
    target, lengths = np.concatenate(targets), _count_tokens(targets)
    shifted = np.roll(target, 1)
    shifted[np.cumsum(lengths) - lengths] = EOS
    source, source_spans = _lay_out(np.concatenate(sources), _count_tokens(sources), device)
    decoder_input, spans = _lay_out(shifted, lengths, device)
    *moved, labels = _to_device([*source, *decoder_input, target], device)
    packed_source = _add_padding_bias(Packed(source_spans, *moved[: len(source)]), dtype)
    repeated = pack([*sources, *sources], device, dtype) if len(sources) < len(targets) else None
    return Batch(packed_source, Packed(spans, *moved[len(source) :]), labels, repeated)


def _count_tokens(sentences: IdLists) -> NDArray[np.int64]:
    return np.fromiter(map(len, sentences), np.int64, len(sentences))


def _pads_sentences(device: torch.device) -> bool:
    return device.type != "cpu"


def _lay_out(
    tokens: NDArray[np.int64], lengths: NDArray[np.int64], device: torch.device
) -> tuple[list[NDArray[Any]], Spans | None]:
    """Return the tensors of `Packed` as arrays, without the bias, and its spans."""
    is_token = np.arange(lengths.max()) < lengths[:, None]
    cells, extra_rows = np.flatnonzero(is_token), (0, -len(tokens) % ROW_MULTIPLE)
    rows = np.stack([tokens, cells % is_token.shape[1] + FIRST_POSITION])
    if _pads_sentences(device):
        padded = np.full((2, is_token.size), PAD)
        padded[:, cells] = rows
        return [*padded, is_token, np.pad(cells, extra_rows)], None
    padded = np.pad(rows, [(0, 0), extra_rows], constant_values=PAD)
    bounds = torch.from_numpy(np.stack([np.cumsum(lengths) - lengths, lengths], axis=1))
    arrays = [*padded, is_token, np.pad(cells, extra_rows), np.cumsum(is_token) - 1]
    return arrays, Spans(bounds, len(tokens))


def _add_padding_bias(source: Packed, dtype: torch.dtype) -> Packed:
    bias = torch.empty_like(source.is_token, dtype=dtype)
    return replace(source, padding_bias=torch.log(source.is_token, out=bias))


def _to_device(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Move integer arrays in one transfer that the host does not wait for."""
    joined = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int64))
    if device.type == "cuda":
        joined = joined.pin_memory()
    parts = joined.to(device, non_blocking=True).split_with_sizes([a.size for a in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
