"""This module predicts the time that each update spends on the link, and advises how to cut it."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from mtdist.cluster.worker.bandwidth import estimate_all_reduce_seconds
from mtdist.config.sections.parallel import Compression, LinkConfig
from mtdist.training.parallel.compression import estimate_bytes_per_element

logger = logging.getLogger(__name__)

_TOLERABLE_SHARE = 0.25
_MILDEST_FIRST: tuple[Compression, ...] = ("bf16", "int8", "int4")
_SYNC_INTERVALS = (10, 20, 50, 100, 200)


@dataclass(frozen=True)
class LinkCost:
    """This class predicts the cost, assuming that no communication overlaps the backward pass."""

    config: LinkConfig
    busbw: float
    """The measured bus bandwidth, in GB/s."""
    parameters: int
    """The number of trainable parameters, whose gradients cross the link."""
    micro_batch_seconds: float
    """The time that one micro-batch takes on the slowest rank."""
    micro_batches: int
    """The number of micro-batches in an update, over all ranks."""
    world_size: int
    is_total_fixed: bool = False
    """Whether --micro-batches-per-update sets `micro_batches`, in place of --update-freq."""
    chosen_max_tokens: int | None = None
    """The --max-tokens that mtdist chose. It would choose fewer for more micro-batches."""

    @property
    def link_seconds(self) -> float:
        size = self.parameters * estimate_bytes_per_element(
            self.config.grad_compress, self.world_size
        )
        return (
            estimate_all_reduce_seconds(int(size), self.world_size, self.busbw)
            / self.config.sync_every
        )

    @property
    def update_seconds(self) -> float:
        per_rank = math.ceil(self.micro_batches / self.world_size)
        return per_rank * self.micro_batch_seconds + self.link_seconds

    @property
    def share(self) -> float:
        """The fraction of each update's time that is spent on the link."""
        return self.link_seconds / self.update_seconds

    @property
    def loses_to_one_rank(self) -> bool:
        return self.update_seconds > self.micro_batches * self.micro_batch_seconds

    def log(self) -> None:
        """Log the prediction, with flags that would help if the link takes too much time."""
        prediction = f"about {self.share:.0%} of each update ({self.link_seconds:.2g} s)"
        if self.loses_to_one_rank:
            alone = "" if self.is_total_fixed else f" with --update-freq {self.micro_batches}"
            logger.warning(
                f"The link is so slow that {self.world_size} ranks will train more slowly than "
                f"one: it will take {prediction}. {self._write_advice()} "
                f"Or train on one node{alone}."
            )
        else:
            advice = f". {self._write_advice()}" if self.share > _TOLERABLE_SHARE else ""
            logger.info("the link will take up to %s%s", prediction, advice)

    def _write_advice(self) -> str:
        compute_seconds = self.link_seconds * (1 - _TOLERABLE_SHARE) / _TOLERABLE_SHARE
        update_freq = math.ceil(compute_seconds / self.micro_batch_seconds)
        options = [
            f"to {_TOLERABLE_SHARE:.0%} with {self._name_batch(update_freq)} (larger batches)"
        ]
        candidates = [
            self._replace_config(grad_compress=compression) for compression in _MILDEST_FIRST
        ]
        compressed = _pick_first_within(_TOLERABLE_SHARE, candidates)
        if compressed.share < self.share:
            compression = compressed.config.grad_compress
            options.append(f"to {compressed.share:.0%} with --grad-compress {compression}")
        if compressed.share > _TOLERABLE_SHARE:
            # With --sync-every, exchanges are rare enough that int4 is not needed.
            compression = "int8" if self.world_size < 4 else "bf16"
            candidates = [
                self._replace_config(grad_compress=compression, sync_every=n)
                for n in _SYNC_INTERVALS
            ]
            local = _pick_first_within(_TOLERABLE_SHARE / 2, candidates)
            flags = f"--grad-compress {compression} --sync-every {local.config.sync_every}"
            options.append(f"to {local.share:.0%} with {flags} (some loss of quality)")
        return f"It would fall {', or '.join(options)}."

    def _name_batch(self, update_freq: int) -> str:
        """Return the flags that give each rank this many micro-batches of the present size."""
        size = f" --max-tokens {self.chosen_max_tokens}" if self.chosen_max_tokens else ""
        if self.is_total_fixed:
            return f"--micro-batches-per-update {update_freq * self.world_size}{size}"
        return f"--update-freq {update_freq}{size}"

    def _replace_config(self, **settings: Any) -> "LinkCost":
        return replace(self, config=replace(self.config, **settings))


def _pick_first_within(share: float, candidates: list[LinkCost]) -> LinkCost:
    """Return the first candidate that spends at most `share` on the link, or else the cheapest."""
    cheapest = min(candidates, key=lambda candidate: candidate.share)
    return next((candidate for candidate in candidates if candidate.share <= share), cheapest)
