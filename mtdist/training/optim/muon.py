"""This module implements Muon (Jordan et al., 2024).

Muon updates the matrices of the model's layers. Adam updates the embeddings and all vectors.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from mtdist.config.sections.optimization import OptimizationConfig
from mtdist.torch_internals import foreach_add_, foreach_lerp_, foreach_mul_
from mtdist.training.optim.adam import Adam
from mtdist.training.parallel.parameters import FlatParameters, LocalTensors

# Five steps of this odd polynomial take every singular value that matters to about 1.
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
_ADAM_UPDATE_RMS = 0.2
"""Steps are scaled to the size of Adam's, so that one --lr and --weight-decay serve both."""


class _Views(NamedTuple):
    """These views split a vector that is laid out like the master weights between Adam and Muon."""

    others: list[Tensor]
    matrices: list[list[Tensor]]
    """Muon's matrices in groups of one shape. Each group is orthogonalised in one batch."""


class Muon(Adam):
    """This optimizer combines Muon and Adam. It keeps Muon's momentum in Adam's first moment."""

    def __init__(
        self, parameters: FlatParameters, config: OptimizationConfig, dtype: torch.dtype
    ) -> None:
        """The updates are orthogonalised in `dtype`, if that is fast where the masters are."""
        super().__init__(parameters, config)
        self._flat, model = parameters, parameters.model
        in_layers = {parameter for layer in model.layers() for parameter in layer.parameters()}
        self._matrix_counts = {
            name: model.count_fused_matrices(name)
            for name, parameter in model.named_weights().items()
            if parameter in in_layers and parameter.dim() == 2
        }
        # A CPU has no fast fp16, and one with offloaded weights may lack bf16 too.
        is_fast = parameters.master.is_cuda or (
            dtype == torch.bfloat16 and parameters.device.type == "cpu"
        )
        self._dtype = dtype if is_fast else torch.float32
        self._weights = self._split(parameters.master)
        self._moment_views = [self._split(vector) for (vector,) in self.moments.values()]

    def _update(self, gradients: LocalTensors, learning_rate: float, steps_taken: int) -> None:
        weights, gradient = self._weights, self._split(gradients[0])
        exp_avg, exp_avg_sq = self._moment_views
        if weights.others:
            vectors = [views.others for views in (weights, gradient, exp_avg, exp_avg_sq)]
            self._step_adam(vectors, learning_rate, steps_taken)
        for group in zip(weights.matrices, gradient.matrices, exp_avg.matrices, strict=True):
            self._step_muon(learning_rate, *group)

    def _split(self, vector: Tensor) -> _Views:
        others, by_shape = [], defaultdict(list)
        for name, view in self._flat.split_by_name(vector).items():
            if name in self._matrix_counts:
                for matrix in view.chunk(self._matrix_counts[name]):
                    by_shape[matrix.shape].append(matrix)
            else:
                others.append(view)
        if vector.is_cpu and self._dtype == torch.float32:  # a single matrix stays in the cache
            return _Views(others, [[matrix] for group in by_shape.values() for matrix in group])
        return _Views(others, list(by_shape.values()))

    def _step_muon(
        self, rate: float, weights: list[Tensor], gradients: list[Tensor], momenta: list[Tensor]
    ) -> None:
        momentum = self._config.muon_momentum
        foreach_lerp_(momenta, gradients, 1 - momentum)
        foreach_lerp_(gradients, momenta, momentum)  # Nesterov momentum
        directions = orthogonalize(torch.stack(gradients), self._dtype).contiguous().float()
        size = _ADAM_UPDATE_RMS * math.sqrt(max(weights[0].shape))
        foreach_mul_(weights, 1 - rate * self._config.weight_decay)
        foreach_add_(weights, directions.unbind(), alpha=-rate * size)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of [batch, rows, columns] near 1, by Newton-Schulz iteration."""
    if matrices.size(1) > matrices.size(2):  # the smaller Gram matrix is the cheaper
        return orthogonalize(matrices.mT, dtype).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
