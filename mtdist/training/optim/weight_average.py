"""This module keeps an exponential moving average of the trainable weights."""

from mtdist.torch_internals import foreach_lerp_
from mtdist.training.parallel.parameters import Parameters

_SWAPPED_ROWS = 2**22


class WeightAverage:
    """This average starts from the weights as they are after `num_updates` updates."""

    def __init__(self, parameters: Parameters, decay: float, num_updates: int) -> None:
        self._parameters, self._decay, self._num_updates = parameters, decay, num_updates
        self.tensors = [master.clone() for master in parameters.masters]

    def update(self, num_updates: int) -> None:
        """Move towards the current weights, which stand for all updates since the last call."""
        kept = 1.0
        for update in range(self._num_updates, num_updates):
            kept *= min(self._decay, (update + 1) / (update + 10))  # to forget the start quickly
        if num_updates > self._num_updates:
            foreach_lerp_(self.tensors, list(self._parameters.masters), 1 - kept)
        self._num_updates = num_updates

    def swap(self) -> None:
        """Exchange the average and the weights, piece by piece, to need no room for a copy."""
        for pair in zip(self.tensors, self._parameters.masters, strict=True):
            for own, master in zip(*(t.split(_SWAPPED_ROWS) for t in pair), strict=True):
                held = own.clone()
                own.copy_(master)
                master.copy_(held)
        self._parameters.copy_masters_to_model()
