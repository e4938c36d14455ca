"""This module turns logits into log probabilities, or into a loss and its gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mtdist.model.cpu.library import call_kernel, has_kernels
from mtdist.model.rdrop import add_divergence_gradient


def normalize_logits(logits: Tensor) -> Tensor:
    """Return the fp32 log probabilities of [rows, vocabulary], which may be overwritten."""
    result = logits.float().contiguous()
    if result.requires_grad:
        return result.log_softmax(-1)
    if not has_kernels(result):
        return torch.log_softmax(result, -1, out=result)
    call_kernel("log_softmax", result.dtype, result, *result.shape)
    return result


class Loss(NamedTuple):
    """The label-smoothed loss and the negative log-likelihood are sums over tokens, in nats."""

    smoothed: Tensor
    nll: Tensor


@dataclass(frozen=True)
class CrossEntropy:
    """This loss takes the settings that `compute_output_loss` describes."""

    smoothing: float
    gradient_scale: float
    rdrop_alpha: float

    def differentiate(self, logits: Tensor, labels: Tensor) -> Loss:
        """Overwrite [tokens, vocabulary] with its gradient, and return the loss."""
        # The smoothed distribution is `uniform_mass` everywhere, plus `target_mass` at the label.
        uniform_mass = self.smoothing / (logits.size(1) - 1)
        masses = float(uniform_mass), float(1 - self.smoothing - uniform_mass)
        if not has_kernels(logits):
            return self._differentiate_in_torch(logits, labels[:, None], *masses)
        assert (labels.shape, labels.dtype) == (logits.shape[:1], torch.int64)
        assert ((labels >= 0) & (labels < logits.size(1))).all()
        losses = logits.new_empty(len(labels), 2, dtype=torch.float32)
        settings = *masses, float(self.gradient_scale), float(self.rdrop_alpha)
        call_kernel("cross_entropy", logits.dtype, logits, labels, losses, *logits.shape, *settings)
        return Loss(*(column.sum() for column in losses.T))

    def _differentiate_in_torch(
        self, logits: Tensor, labels: Tensor, uniform_mass: float, target_mass: float
    ) -> Loss:
        # fp16 cannot hold small probabilities; bf16 has the range of fp32.
        dtype = torch.float32 if logits.dtype == torch.float16 else logits.dtype
        probabilities = logits.softmax(-1, dtype=dtype)
        at_label = probabilities.gather(1, labels)
        # The floor caps a token's reported loss at 87 nats, and leaves the gradients alone.
        floored = at_label.clamp(min=torch.finfo(torch.float32).tiny).float()
        smoothed = nll = torch.xlogy(-1, floored).sum()
        if uniform_mass:  # every -log p is the label's, plus the difference of the two logits
            label_sum, logit_sum = (
                x.sum(dtype=torch.float32) for x in (logits.gather(1, labels), logits)
            )
            spread = label_sum.sub_(logit_sum, alpha=1 / logits.size(1))
            smoothed = nll.add(spread, alpha=uniform_mass * logits.size(1))
        if self.rdrop_alpha:
            smoothed = smoothed + add_divergence_gradient(logits, probabilities, self.rdrop_alpha)
            at_label = probabilities.gather(1, labels)
        probabilities.scatter_(1, labels, at_label - target_mass)
        if self.gradient_scale == 1:
            torch.sub(probabilities, uniform_mass, out=logits)
        else:
            torch.mul(probabilities.sub_(uniform_mass), self.gradient_scale, out=logits)
        return Loss(smoothed, nll.detach())  # autograd needs two objects, even for one value
