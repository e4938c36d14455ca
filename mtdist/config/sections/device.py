"""These options choose the device and the number format to compute in."""

from typing import Annotated, Literal

from pydantic import NonNegativeInt

from mtdist.config.options import PER_NODE, Flag, section

Precision = Literal["bf16", "fp16", "fp32", "int8"]


@section
class DeviceChoice:
    """Device."""

    cpu: Annotated[bool, PER_NODE] = False
    """Use the CPU even if there is a GPU."""
    device_id: Annotated[NonNegativeInt, PER_NODE] = 0
    """The number of the GPU to use. With several ranks on a node, this is the first rank's GPU."""


@section
class DeviceConfig(DeviceChoice):
    """Device."""

    precision: Annotated[Literal["auto", Precision], Flag(shorthands=("fp16", "bf16"))] = "auto"
    """The number format to compute in: bf16, fp16, fp32 or int8. With auto, training uses the best
    of the first three that every node supports, and the other commands use fp32. int8 trains
    mtdist's own transformer faster on CPUs with AVX-512 VNNI but without AMX. Anywhere else, and
    with --compile, it means auto."""

    @property
    def inference_precision(self) -> Precision:
        """The precision of the commands that do not train."""
        return "fp32" if self.precision in ("auto", "int8") else self.precision
