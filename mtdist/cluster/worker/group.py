"""This module wraps torch.distributed's collectives, so that other code need not import them."""

import json
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mtdist.cluster import nccl
from mtdist.cluster.worker.supervisor_link import BackendError
from mtdist.config.sections.cluster import Reduction
from mtdist.errors import ClusterError

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
}
# torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_SLOT_BYTES = 1024
_SLOT_HEADER = struct.Struct("<QQ")  # sequence number, payload length
_SLOT_PAYLOAD_BYTES = _SLOT_BYTES - _SLOT_HEADER.size
# Far above any real value. It keeps a garbled length from becoming an allocation.
_MAX_PAYLOAD_BYTES = 2**31
_NO_NUMBERS = torch.empty(0, dtype=torch.float64, device="cpu")


@contextmanager
def wrap_backend_errors() -> Iterator[None]:
    """Raise the backend's failures, which are mostly plain RuntimeErrors, as `BackendError`."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        text = str(error)
        if nccl.is_cuda_failure(text):
            raise
        # gloo puts its source location before the cause, and general advice after it.
        cause = re.sub(r"^\[\S+:\d+\] |\. This is typically.*", "", text.strip().split("\n")[0])
        raise BackendError(nccl.find_failure(text) or cause) from error


class Group:
    """This is the process group of a single rank, and the interface of `TorchGroup`."""

    rank = 0
    world_size = 1
    transport_device = torch.device("cpu")
    """The device from which the backend can send a tensor without another copy."""

    def start_all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> Callable[[], None]:
        """Start an all-reduce of `tensor` in place, and return a function that waits for it."""
        return lambda: None

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrite `tensor` with that of rank `source`."""

    def start_all_gather(self, full: Tensor, shard: Tensor) -> Callable[[], None]:
        """Start an all-gather, and return a function that waits for it.

        `shard` has the shape (n,), and `full` the shape (world_size * n,).
        """
        full.copy_(shard)
        return lambda: None

    def all_gather(self, full: Tensor, shard: Tensor) -> None:
        self.start_all_gather(full, shard)()

    def reduce_scatter(self, shard: Tensor, full: Tensor, op: Reduction = "sum") -> None:
        """Reduce `full` (world_size * n,) over the ranks, into this rank's `shard` (n,)."""
        shard.copy_(full)

    def all_gather_list(self, value: Any) -> list[Any]:
        """Return every rank's value, by rank. A value is anything that JSON can hold."""
        return [gathered for gathered, _ in self.all_gather_with_numbers(value, _NO_NUMBERS)]

    def all_gather_with_numbers(self, value: Any, numbers: Tensor) -> list[tuple[Any, list[float]]]:
        """Return every rank's value and `numbers`, and wait for the device only once.

        `numbers` is a short vector of float64, which the device may still be computing.
        """
        return [(json.loads(json.dumps(value)), numbers.tolist())]

    def barrier(self) -> None:
        self.all_gather_list(None)


class TorchGroup(Group):
    """This group runs the collectives on torch.distributed's default process group."""

    def __init__(self, transport_device: torch.device) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.transport_device = transport_device
        self._sequence_number = 0

    def start_all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> Callable[[], None]:
        with wrap_backend_errors():
            return partial(_wait, dist.all_reduce(tensor, _OPS[op], async_op=True))

    def broadcast(self, tensor: Tensor, source: int) -> None:
        with wrap_backend_errors():
            staged = tensor.to(self.transport_device)
            dist.broadcast(staged, source)
            if self.rank != source:  # the source's tensor may be mapped from a file
                tensor.copy_(staged)

    def start_all_gather(self, full: Tensor, shard: Tensor) -> Callable[[], None]:
        with wrap_backend_errors():
            return partial(_wait, _all_gather(full, shard, async_op=True))

    def reduce_scatter(self, shard: Tensor, full: Tensor, op: Reduction = "sum") -> None:
        with wrap_backend_errors():
            _reduce_scatter(shard, full, _OPS[op])

    def all_gather_with_numbers(self, value: Any, numbers: Tensor) -> list[tuple[Any, list[float]]]:
        # One gather of a fixed slot is usually enough. The slot gives the payload's length, so
        # all ranks see when a second round is needed for the rest.
        vector = struct.Struct(f"={len(numbers)}d")
        payload = bytes(vector.size) + json.dumps(value, separators=(",", ":")).encode()
        self._sequence_number += 1
        header = _SLOT_HEADER.pack(self._sequence_number, len(payload))
        slot = self._stage(header + payload[:_SLOT_PAYLOAD_BYTES], _SLOT_BYTES)
        slot[len(header) : len(header) + vector.size].view(torch.float64).copy_(numbers)
        slots = self._all_gather_bytes(slot)
        calls, lengths = zip(*map(_SLOT_HEADER.unpack_from, slots), strict=True)
        if len(set(calls)) > 1:
            raise ClusterError(
                f"The ranks are out of step: they are at all_gather_list calls {list(calls)}."
            )
        if max(lengths) > _MAX_PAYLOAD_BYTES:
            raise ClusterError(f"all_gather_list was offered {max(lengths):,} bytes by one rank.")
        payloads = [slot[_SLOT_HEADER.size :] for slot in slots]
        if (overflow := max(lengths) - _SLOT_PAYLOAD_BYTES) > 0:
            remainders = self._all_gather_bytes(
                self._stage(payload[_SLOT_PAYLOAD_BYTES:], overflow)
            )
            payloads = [start + rest for start, rest in zip(payloads, remainders, strict=True)]
        return [
            (json.loads(data[vector.size : length]), list(vector.unpack_from(data)))
            for data, length in zip(payloads, lengths, strict=True)
        ]

    def _stage(self, data: bytes, size: int) -> Tensor:
        """Pad `data` to `size`, and start moving it to the transport device."""
        local = torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)
        if self.transport_device.type == "cuda":
            local = local.pin_memory()
        return local.to(self.transport_device, non_blocking=True)

    def _all_gather_bytes(self, local: Tensor) -> list[bytes]:
        gathered = local.new_empty(self.world_size, len(local))
        with wrap_backend_errors():
            dist.all_gather(list(gathered), local)
        return [row.tobytes() for row in gathered.cpu().numpy()]


def _wait(work: Any) -> None:
    with wrap_backend_errors():
        work.wait()
