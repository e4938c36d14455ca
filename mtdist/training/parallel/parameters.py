"""This module holds a model's weights: fp32 masters for the trainable ones, and the frozen ones."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mtdist.model.protocol import TranslationModel

ROW_LENGTH = 1024
"""Flat vectors are padded with zeros to a multiple of this length."""

LocalTensors = Sequence[Tensor]
"""These tensors are laid out like `Parameters.masters`, as gradients and moments are."""

_HOST = torch.device("cpu")


class Parameters(ABC):
    """This class holds a model's weights on one rank. Those without `requires_grad` are frozen.

    The device has a frozen weight only in the precision that the model computes in. Checkpoints
    need its exact value, which waits in a file in the folder `scratch`.
    """

    masters: LocalTensors
    """The trainable weights in fp32, which the optimizer updates."""
    replicas: Sequence[Tensor] = ()
    """The vectors of weights, frozen ones included, that must be equal on all ranks."""
    is_sharded = False

    def __init__(self, model: TranslationModel, device: torch.device, dtype: torch.dtype) -> None:
        """The model will compute on `device` in `dtype`."""
        self.model, self.device, self.dtype = model, device, dtype
        self.trainable = {name: p for name, p in model.named_weights().items() if p.requires_grad}
        self.trainable_size = sum(parameter.numel() for parameter in self.trainable.values())
        self.size = sum(parameter.numel() for parameter in model.parameters())
        self._originals: dict[str, Tensor] = {}
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device, dtype))

    @property
    def frozen_names(self) -> list[str]:
        return list(self._originals)

    @abstractmethod
    def gather(self, tensors: LocalTensors, *, keep: bool = True) -> dict[str, Tensor]:
        """Return whole copies of `tensors` on the CPU, by parameter name.

        Every rank must call this method. A rank that does not `keep` the result only contributes.
        """

    @abstractmethod
    def fill(self, tensors: LocalTensors, values: Mapping[str, Tensor]) -> None:
        """Copy this rank's share of whole `values` into `tensors`. This is `gather`'s inverse."""

    def gather_weights(
        self, trainable: LocalTensors = (), *, keep: bool = True
    ) -> dict[str, Tensor]:
        """Gather all weights in fp32, with `trainable` in place of the masters if it is given.

        The frozen ones are what was loaded, and are not copied.
        """
        return self.gather(trainable or self.masters, keep=keep) | (self._originals if keep else {})

    @abstractmethod
    def copy_masters_to_model(self) -> None:
        """Make the model compute with the current master weights."""

    def _list_frozen(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_weights().items() if not p.requires_grad}


class FlatParameters(Parameters):
    """The trainable weights lie in one vector, so a step, a cast or an all-reduce is one call."""

    def __init__(
        self,
        model: TranslationModel,
        device: torch.device,
        dtype: torch.dtype,
        *,
        offload: bool = False,
        scratch: Path | None = None,
    ) -> None:
        super().__init__(model, device, dtype)
        self._layout = _Layout(self.trainable)
        self.master = self._layout.move_into_vector(self.trainable, _HOST if offload else device)
        self._compute = self.master.to(device, dtype)  # the same tensor, if neither differs
        for name, view in self.split_by_name(self._compute).items():
            self.trainable[name].data = view
        self.masters, self.replicas = [self.master], [self.master]

        if frozen := self._list_frozen():
            is_exact = (device, dtype) == (_HOST, torch.float32)
            self._originals = {} if is_exact else spill_to_disk(frozen, scratch)
            self.replicas.append(_Layout(frozen).move_into_vector(frozen, device, dtype))
            self._originals = self._originals or {name: p.data for name, p in frozen.items()}

    def split_by_name(self, vector: Tensor) -> dict[str, Tensor]:
        """Return each trainable parameter's view of a vector that is laid out like `master`."""
        return self._layout.split(vector)

    def gather(self, tensors: LocalTensors, *, keep: bool = True) -> dict[str, Tensor]:
        return self.split_by_name(tensors[0].to(_HOST, copy=True)) if keep else {}

    def fill(self, tensors: LocalTensors, values: Mapping[str, Tensor]) -> None:
        for name, view in self.split_by_name(tensors[0]).items():
            view.copy_(values[name])

    def copy_masters_to_model(self) -> None:
        if self._compute is not self.master:
            self._compute.copy_(self.master)


class _Layout:
    """A layout puts weights one after another in a vector."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._shapes = {name: weight.shape for name, weight in weights.items()}
        self._sizes = [weight.numel() for weight in weights.values()]

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector[: sum(self._sizes)].split_with_sizes(self._sizes)
        return {
            name: piece.view(shape)
            for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)
        }

    def move_into_vector(
        self,
        parameters: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Make the parameters views of a new vector. Each frees its own memory as it moves."""
        size = sum(self._sizes)
        vector = torch.empty(size + -size % ROW_LENGTH, device=device, dtype=dtype)
        vector[size:] = 0
        for name, view in self.split(vector).items():
            parameters[name].data = view.copy_(parameters[name].data)
        return vector


def spill_to_disk(weights: Mapping[str, Tensor], folder: Path | None) -> dict[str, Tensor]:
    """Return copies of fp32 weights that lie in a nameless file, and so need no memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        for weight in weights.values():
            file.write(weight.detach().contiguous().numpy().data)
        file.flush()
        return _Layout(weights).split(torch.from_numpy(np.memmap(file, np.float32, mode="c")))
