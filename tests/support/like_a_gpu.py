"""This module counts what the host asks of a GPU, with the meta device in the GPU's place."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

META = torch.device("meta")
NOT_KERNELS = ("empty", "empty_like", "new_empty", "_unsafe_view", "lift_fresh", "detach", "t")


class LikeAGpu(TorchFunctionMode):
    """The meta device takes the GPU's paths, but has no values and lacks two fused kernels."""

    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.tolist and args[0].is_meta:
            self.waits += 1  # any other way to read a value raises
            return torch.ones(args[0].shape).tolist()
        if function is torch.Tensor.to and args[0].is_meta and args[1:] == ("cpu",):
            self.waits += not kwargs.get("non_blocking")
            return torch.full(args[0].shape, -torch.inf).to(args[0].dtype)
        if function is F.dropout:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if function is F.scaled_dot_product_attention:
            mask, fused = kwargs.get("attn_mask"), torch._scaled_dot_product_efficient_attention
            if mask is not None and mask.dtype == torch.bool:
                mask = torch.where(mask, 0, args[0].new_full((), -torch.inf))
            query, *others = args  # with grouped queries, the others have fewer heads
            args = (
                query,
                *(
                    x.repeat_interleave(query.size(1) // x.size(1), 1)
                    if x.size(1) < query.size(1)
                    else x
                    for x in others
                ),
            )
            return fused(*args, mask, True)[0]
        return function(*args, **kwargs)


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        tensors = [t for t in torch.utils._pytree.tree_leaves([args, result]) if torch.is_tensor(t)]
        if any(t.is_meta for t in tensors) and not (operator.is_view or name in NOT_KERNELS):
            self.counts[name] += 1
        return result
