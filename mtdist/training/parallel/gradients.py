"""This module sums replicated gradients in one fp32 vector, all-reduced during backward.

torch's DDP wrapper does not fit here. It rebuilds its buckets, so a resumed run would round
differently, and a rank cannot take part in an update without a batch of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mtdist.cluster.worker.group import Group
from mtdist.config.sections.parallel import Compression
from mtdist.training.parallel.compression import start_sum
from mtdist.training.parallel.parameters import ROW_LENGTH, FlatParameters, LocalTensors

# Enough buckets for the link to work while backward runs, even for a small model.
_TARGET_BUCKET_COUNT = 8
_MAX_BUCKET_ELEMENTS = 2**23
_CPU_CHUNK_ELEMENTS = 2**17


class Gradients(ABC):
    """This class sums the gradients of the trainable weights over an update's passes and ranks.

    A parameter that gets no gradient in a pass counts as getting zeros.
    """

    @property
    @abstractmethod
    def totals(self) -> LocalTensors:
        """The sums so far."""

    @abstractmethod
    def clear(self) -> None:
        """Reset the sums for a new update."""

    @abstractmethod
    def add(self, loss: Tensor, *, is_last: bool) -> None:
        """Add the gradient of `loss`. A rank's last pass overlaps with the sum over ranks."""

    @abstractmethod
    def sum_over_ranks(self) -> Tensor:
        """Finish the sum over the ranks, and return its norm. Idle ranks must call this too."""


@dataclass
class _Bucket:
    """A bucket holds neighbouring parameters, whose gradients are all-reduced together."""

    parameters: list[Tensor]
    total: Tensor
    """These parameters' part of the flat sum."""
    pending: int = 0
    """The number of parameters that the running backward pass has yet to reach."""


class ReplicatedGradients(Gradients):
    """Every rank holds the whole sum of these gradients."""

    def __init__(
        self, parameters: FlatParameters, group: Group, compression: Compression = "none"
    ) -> None:
        self.total = torch.zeros_like(parameters.master, device=parameters.device)
        self._start_sum = partial(start_sum, group=group, compression=compression)
        self._buckets = _make_buckets(parameters, self.total, group.world_size)
        self._reductions: list[Callable[[], None]] = []
        self._is_last_backward = False
        for bucket in self._buckets:
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, bucket))

    @property
    def totals(self) -> LocalTensors:
        return [self.total]

    def clear(self) -> None:
        self.total.zero_()
        self._reductions.clear()

    def add(self, loss: Tensor, *, is_last: bool) -> None:
        self._is_last_backward = is_last
        for bucket in self._buckets:
            bucket.pending = len(bucket.parameters)
        if loss.requires_grad:  # false if the pass used only frozen weights
            loss.backward()
        for bucket in self._buckets:
            if bucket.pending:  # some of its parameters went unused
                self._accumulate(bucket)

    def sum_over_ranks(self) -> Tensor:
        self._start_reducing_ready_buckets()
        for wait in self._reductions:
            wait()
        # Take the norm in two stages, since one fp32 sum of millions of squares is inexact.
        norm: Tensor = self.total.view(-1, ROW_LENGTH).norm(dim=1).norm(dtype=torch.float64)
        return norm

    def _on_gradient(self, bucket: _Bucket, _: Tensor) -> None:
        bucket.pending -= 1
        if not bucket.pending:
            self._accumulate(bucket)

    def _accumulate(self, bucket: _Bucket) -> None:
        """Move the bucket's gradients from its parameters into the fp32 sum."""
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in bucket.parameters]
        flat = (
            torch.cat([grad.flatten() for grad in grads]) if len(grads) > 1 else grads[0].flatten()
        )
        # A CPU first copies a 16-bit summand to fp32, so let that copy stay in its cache.
        step = _CPU_CHUNK_ELEMENTS if flat.is_cpu else len(flat)
        for total, summand in zip(bucket.total.split(step), flat.split(step), strict=True):
            total += summand
        for parameter in bucket.parameters:
            parameter.grad = None
        bucket.pending = 0
        if self._is_last_backward:
            self._start_reducing_ready_buckets()

    def _start_reducing_ready_buckets(self) -> None:
        # Every rank must start the same collectives in the same order.
        for bucket in self._buckets[len(self._reductions) :]:
            if bucket.pending:
                return
            self._reductions.append(self._start_sum(bucket.total))


def _make_buckets(parameters: FlatParameters, total: Tensor, ranks: int) -> list[_Bucket]:
    """Group the trainable parameters from last to first, which is about backward's order."""
    count = _TARGET_BUCKET_COUNT if ranks > 1 else 1
    limit = min(_MAX_BUCKET_ELEMENTS, parameters.trainable_size // count)
    buckets: list[_Bucket] = []
    end = parameters.trainable_size
    for parameter in reversed(parameters.trainable.values()):
        start = end - parameter.numel()
        if buckets and len(buckets[-1].total) + parameter.numel() <= limit:
            bucket = buckets[-1]
            bucket.parameters.insert(0, parameter)
            bucket.total = total[start : end + len(bucket.total)]
        else:
            buckets.append(_Bucket([parameter], total[start:end]))
        end = start
    return buckets
