"""The allow-list. A pickle can name any function, so no name in a file is ever imported."""

import re
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mtdist.checkpoint.file import DamagedCheckpointError
from mtdist.config.options import Values
from mtdist.errors import DataError


class Record:
    """Stands in for a class or a function: it keeps what the pickle gives it, and does nothing."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _numpy_scalar(dtype: Record, data: bytes) -> object:
    code = dtype.arguments[0]
    return np.frombuffer(data, f"<{code}").item() if re.fullmatch(r"[biuf]\d", code) else None


def _default_dict(_factory: object = None) -> Values:
    return {}


_RECORDS = {
    "argparse": "Namespace",
    # Training statistics.
    "fairseq.meters": "AverageMeter StopwatchMeter TimeMeter",
    "fairseq.logging.meters": "AverageMeter StopwatchMeter SumMeter TimeMeter",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct",
    "numpy._core.multiarray": "_reconstruct",
    # A config that was saved as omegaconf's objects, and the types that they declare.
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
    "builtins": "bool dict float int list str type",
    "typing": "Any Dict List Tuple Union",
    "_operator": "getitem",
}
_STAND_INS: list[Any] = [
    *((Record, f"{module}.{name}") for module, names in _RECORDS.items() for name in names.split()),
    (_numpy_scalar, "numpy.core.multiarray.scalar"),
    (_numpy_scalar, "numpy._core.multiarray.scalar"),
    (_default_dict, "collections.defaultdict"),
]


def unpickle(path: Path) -> Any:
    """Tensors and plain containers, as torch allows them, and a `Record` for anything else."""
    try:
        with torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings(action="ignore"):
            # Mapped, the optimizer's two thirds of a file take no memory unless they are used.
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can fail in any way
        if name := re.search(r"GLOBAL (\S+)", str(error)):
            raise DataError(
                f"{path} is refused: it names {name[1]}, which is not on mtdist's allow-list, and "
                "loading it could run code.\nIf you trust the file, load it where it was made, "
                "remove that object, and save it again."
            ) from None
        raise DamagedCheckpointError(path, "torch cannot read it; it may be cut short") from None


def verify_archive(path: Path) -> None:
    """torch writes a checksum for each tensor, but never looks at it again."""
    # Legacy files are not archives, and some large ones have headers that only torch can read.
    with suppress(zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(path) as archive:
        for member in filter(lambda member: member.CRC, archive.infolist()):
            with archive.open(member) as file:
                try:
                    while file.read(2**24):
                        pass
                except (zipfile.BadZipFile, EOFError):
                    detail = f"{member.filename} fails the checksum"
                    raise DamagedCheckpointError(path, detail) from None


def plain(value: Any) -> Any:
    """A Namespace or an omegaconf tree as dicts and lists."""
    if isinstance(value, Record):
        state = value.state if isinstance(value.state, dict) else {}
        return plain(state.get("_content", state.get("_val", state)))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value
