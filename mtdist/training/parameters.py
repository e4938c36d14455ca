"""A model's parameters as one flat fp32 vector, which the model computes from."""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn

ROW_LENGTH = 1024
"""The vector is padded with zeros to a multiple of this."""


class FlatParameters:
    """Moves `model` to `device` and `dtype`, and keeps fp32 master weights for the optimizer.

    Flat vectors make the optimizer step, the cast back and each all-reduce a single call.
    """

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        named = dict(model.named_parameters())
        sizes = [parameter.numel() for parameter in named.values()]
        self.size = sum(sizes)
        self._shapes = {name: parameter.shape for name, parameter in named.items()}
        self._starts = dict(zip(named, accumulate(sizes, initial=0), strict=False))
        self.master = torch.zeros(self.size + -self.size % ROW_LENGTH, device=device)
        self.fill(self.master, named)

        model.to(device, dtype)
        self.tensors = list(model.parameters())
        self._compute = self.master.to(dtype)  # in fp32, the master weights themselves
        for parameter, view in zip(self.tensors, self.by_name(self._compute).values(), strict=True):
            parameter.data = view

    def by_name(self, vector: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of a vector that is laid out like the master weights."""
        return {
            name: vector[start : start + self._shapes[name].numel()].view(self._shapes[name])
            for name, start in self._starts.items()
        }

    def fill(self, vector: Tensor, values: Mapping[str, Tensor]) -> None:
        for name, view in self.by_name(vector).items():
            view.copy_(values[name].detach())

    def publish(self) -> None:
        """Let the model see a change to the master weights."""
        if self._compute is not self.master:
            self._compute.copy_(self.master)
