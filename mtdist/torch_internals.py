"""This module wraps the private torch APIs that mtdist uses. Check it when torch is upgraded."""

from collections.abc import Iterable
from datetime import timedelta

import torch
from torch import Tensor

foreach_add_ = torch._foreach_add_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_


def has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def has_onednn_linear() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with oneDNN, outside autograd."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


def configure_compiler() -> None:
    """Set torch.compile up for batches of changing shape, and for restarts."""
    # The compiler's modules take seconds to import, so only a run that compiles imports them.
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as autograd_config
    from torch.fx.experimental import _config as shapes_config

    # Without this, torch caches nothing, and every restart compiles all layers again.
    autograd_config.autograd_cache_allow_custom_autograd_functions = True
    # Without this, sizes that happen to be equal in the first batch are compiled as always equal.
    shapes_config.use_duck_shape = False
    # All layers of a transformers model count towards one limit, each with and without masks.
    dynamo_config.recompile_limit = 64


def mark_dynamic(dimensions: Iterable[tuple[Tensor, int]]) -> None:
    """Tell torch.compile that the sizes of these dimensions change from call to call."""
    from torch._dynamo import maybe_mark_dynamic

    for tensor, dimension in dimensions:
        maybe_mark_dynamic(tensor, dimension)


def unwrap_compiler_error(error: Exception) -> Exception:
    """Return the cause of a failed compilation, since torch's wrapper only names the backend."""
    return getattr(error, "inner_exception", error)


def create_gloo_group(
    address: str, store: object, rank: int, size: int, timeout: timedelta
) -> object:
    """Return a gloo process group that listens on `address`, which public APIs cannot choose."""
    gloo = torch.distributed.ProcessGroupGloo
    options = gloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return gloo(store, rank, size, options)  # type: ignore[arg-type]
