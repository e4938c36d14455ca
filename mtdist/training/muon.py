"""Muon (Jordan et al., 2024) for the layers' matrices, and Adam for embeddings and vectors."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from mtdist.config.optimization import OptimizationConfig
from mtdist.training.optimizer import Adam
from mtdist.training.parameters import FlatParameters, Parts

# Five rounds of this odd polynomial take every singular value that matters to about 1.
_POLYNOMIAL, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_ADAMS_RMS = 0.2
"""Steps are scaled to the size of Adam's, so that one --lr and --weight-decay serve both."""
_STACKED = {"qkv_proj": 3, "kv_proj": 2}


class Muon(Adam):
    """A matrix keeps its momentum where Adam would keep its first average."""

    def __init__(
        self, parameters: FlatParameters, config: OptimizationConfig, dtype: torch.dtype
    ) -> None:
        super().__init__(parameters, config)
        self._flat = parameters
        # fp16 lacks the range, and a CPU with offloaded weights may lack bf16.
        is_fast = dtype == torch.bfloat16 and parameters.master.device == parameters.device
        self._dtype = dtype if is_fast else torch.float32

    def _update(self, gradients: Parts, learning_rate: float, steps_taken: int) -> None:
        (gradient,), (first,), (second,) = gradients, *self.averages.values()
        vectors = (self._flat.master, gradient, first, second)
        self._adam([*map(self._others, vectors)], learning_rate, steps_taken)
        for weights, grads, momenta in zip(*map(self._matrices, vectors[:3]), strict=True):
            self._muon(weights, grads, momenta, learning_rate)

    def _others(self, vector: Tensor) -> list[Tensor]:
        return [
            part for name, part in self._flat.by_name(vector).items() if not _is_matrix(name, part)
        ]

    def _matrices(self, vector: Tensor) -> list[list[Tensor]]:
        """In groups of one shape, which are orthogonalised together."""
        by_shape = defaultdict(list)
        for name, part in self._flat.by_name(vector).items():
            if _is_matrix(name, part):
                for matrix in part.chunk(_STACKED.get(name.split(".")[-2], 1)):
                    by_shape[matrix.shape].append(matrix)
        return list(by_shape.values())

    def _muon(
        self, weights: list[Tensor], gradients: list[Tensor], momenta: list[Tensor], rate: float
    ) -> None:
        momentum = self._config.muon_momentum
        torch._foreach_lerp_(momenta, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, momenta, momentum)  # Nesterov's look ahead
        directions = orthogonalized(torch.stack(gradients), self._dtype).float()
        size = _ADAMS_RMS * math.sqrt(max(weights[0].shape))
        torch._foreach_mul_(weights, 1 - rate * self._config.weight_decay)
        torch._foreach_add_(weights, directions.unbind(), alpha=-rate * size)


def _is_matrix(name: str, part: Tensor) -> bool:
    return ".layers." in name and part.dim() == 2


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Each matrix with its singular values brought near 1, by Newton-Schulz iteration."""
    if matrices.size(1) > matrices.size(2):  # the smaller Gram matrix is the cheaper
        return orthogonalized(matrices.mT, dtype).mT
    a, b, c = _POLYNOMIAL
    x: Tensor = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)).to(dtype)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
