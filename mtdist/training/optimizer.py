"""fairseq's Adam, as one fused step on the master weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mtdist.config.optimization import OptimizationConfig
from mtdist.training.parameters import Parameters, Parts


class Adam:
    def __init__(self, parameters: Parameters, config: OptimizationConfig) -> None:
        self._parameters, self._config = parameters, config
        self.averages = {
            name: [torch.zeros_like(master) for master in parameters.masters]
            for name in ("exp_avg", "exp_avg_sq")
        }

    def step(self, totals: Parts, scale: float, learning_rate: float, steps_taken: int) -> None:
        """The gradient is `totals`, which this uses up, times `scale`."""
        masters, (beta1, beta2) = list(self._parameters.masters), self._config.adam_betas
        torch._foreach_mul_(list(totals), scale)
        adamw(
            masters,
            [total.to(masters[0].device) for total in totals],
            self.averages["exp_avg"],
            self.averages["exp_avg_sq"],
            max_exp_avg_sqs=[],
            state_steps=list(masters[0].new_full((len(masters),), steps_taken)),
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

    def gather_state(self, *, keep: bool = True) -> dict[str, Tensor]:
        """Copies of the averages, by `average.parameter` name."""
        return {
            f"{average}.{name}": whole
            for average, parts in self.averages.items()
            for name, whole in self._parameters.gather(parts, keep=keep).items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for average, parts in self.averages.items():
            own = {name.removeprefix(f"{average}."): whole for name, whole in state.items()}
            self._parameters.fill(parts, own)
