"""What the link costs each update, and whether the further ranks are worth it."""

import logging
import math
from dataclasses import dataclass

logger = logging.getLogger(__name__)

_TOLERABLE_SHARE = 0.25


@dataclass(frozen=True)
class LinkCost:
    """A prediction that counts on no overlap of the exchange with backward."""

    link_seconds: float
    micro_batch_seconds: float
    """On the slowest rank."""
    micro_batches: int
    """In an update, on all ranks together."""
    world_size: int

    @property
    def update_seconds(self) -> float:
        each = math.ceil(self.micro_batches / self.world_size)
        return each * self.micro_batch_seconds + self.link_seconds

    @property
    def loses_to_one_rank(self) -> bool:
        return self.update_seconds > self.micro_batches * self.micro_batch_seconds

    @property
    def advisable_update_freq(self) -> int:
        compute_seconds = self.link_seconds * (1 - _TOLERABLE_SHARE) / _TOLERABLE_SHARE
        return math.ceil(compute_seconds / self.micro_batch_seconds)

    def log(self) -> None:
        share = self.link_seconds / self.update_seconds
        prediction = f"about {share:.0%} of each update ({self.link_seconds:.2g} s)"
        if not self.loses_to_one_rank:
            logger.info("the link will take up to %s", prediction)
            return
        logger.warning(
            f"The link is so slow that {self.world_size} ranks will train more slowly than one: it "
            f"will take {prediction}. --update-freq {self.advisable_update_freq} would bring that "
            f"to {_TOLERABLE_SHARE:.0%}, with larger batches; so would a higher --max-tokens. Or "
            f"train on one node with --update-freq {self.micro_batches}."
        )
