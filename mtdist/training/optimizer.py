"""fairseq's Adam, as one fused step on the flat master weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mtdist.config.train import OptimizationConfig
from mtdist.training.parameters import FlatParameters


class Adam:
    def __init__(self, parameters: FlatParameters, config: OptimizationConfig) -> None:
        self._parameters, self._config = parameters, config
        self._averages = {
            name: torch.zeros_like(parameters.master) for name in ("exp_avg", "exp_avg_sq")
        }

    def step(self, gradient: Tensor, learning_rate: float, steps_taken: int) -> None:
        beta1, beta2 = self._config.adam_betas
        adamw(
            [self._parameters.master],
            [gradient],
            [self._averages["exp_avg"]],
            [self._averages["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[gradient.new_full((), steps_taken)],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            lr=learning_rate,
            weight_decay=self._config.weight_decay,
            # fairseq adds epsilon before the bias correction, and torch after it.
            eps=self._config.adam_eps / math.sqrt(1 - beta2 ** (steps_taken + 1)),
        )
        self._parameters.publish()

    def state(self) -> dict[str, Tensor]:
        """Views of the averages, by `average.parameter` name."""
        return {
            f"{average}.{name}": view
            for average, vector in self._averages.items()
            for name, view in self._parameters.by_name(vector).items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for name, view in self.state().items():
            view.copy_(state[name])
