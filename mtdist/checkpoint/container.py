"""This module stores a JSON manifest and named tensors in a safetensors file, with checksums."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mtdist.checkpoint.file_types import is_pickled
from mtdist.checkpoint.migration import upgrade_header
from mtdist.config.options import Values
from mtdist.errors import DataError
from mtdist.version import __version__

FORMAT_VERSION = 2

_BASE_NAME = re.compile(r"base\.[0-9a-f]{16}\.safetensors")


class DamagedCheckpointError(DataError):
    """A file fails its checksums, or is not a checkpoint at all."""

    def __init__(self, path: Path, detail: object) -> None:
        super().__init__(f"{path} is damaged, or is not a checkpoint: {detail}.")


def write_container(
    path: Path, manifest: Values, tensors: Mapping[str, Tensor], base: Path | None = None
) -> None:
    """Write the manifest and the tensors, which may have any dtype, with their checksums.

    `base` is a container in the same folder. The tensors that it holds are named, but left out.
    """
    checksums: dict[str, int] = {}
    if base:
        with open_container(base) as file:
            checksums, manifest = file.checksums, manifest | {"base": base.name}
    own = sorted(tensors.keys() - checksums.keys())
    stored = {name: tensors[name].detach().cpu().contiguous() for name in own}
    checksums |= {name: _compute_crc32(tensor) for name, tensor in stored.items()}
    text = json.dumps({"mtdist_version": __version__, **manifest, "crc32": checksums})
    metadata = {
        "mtdist_format": str(FORMAT_VERSION),
        "manifest": text,
        "sha256": _compute_sha256(text),
    }
    write_safetensors(path, stored, metadata)


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file with the usual permissions. A failure raises an OSError."""
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask
    try:
        safetensors.torch.save_file(dict(tensors), path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def name_base(tensors: Mapping[str, Tensor]) -> str:
    """Return the file name for a container of these tensors, which holds a hash of them."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{list(tensors[name].shape)}".encode())
        digest.update(_view_bytes(tensors[name]))
    return f"base.{digest.hexdigest()[:16]}.safetensors"


class Container:
    """This class reads an open checkpoint file of any format, as if it had the current one."""

    def __init__(self, file: Any, path: Path, stack: ExitStack) -> None:
        self._file, self._path, self._stack = file, path, stack
        metadata = file.metadata() or {}
        version = metadata.get("mtdist_format", "")
        if not version.isdecimal() or not int(version):
            raise DamagedCheckpointError(path, "it has no mtdist header")
        if int(version) > FORMAT_VERSION:
            raise DataError(
                f"{path} has checkpoint format {version}, but mtdist {__version__} reads only up "
                f"to {FORMAT_VERSION}. Upgrade mtdist."
            )
        text = metadata.get("manifest", "")
        if _compute_sha256(text) != metadata.get("sha256"):
            raise DamagedCheckpointError(path, "its header fails the checksum")
        try:
            self.manifest, self._stored_names = upgrade_header(int(version), json.loads(text), path)
        except KeyError as error:  # the checksum does not cover the version
            raise DamagedCheckpointError(path, f"its header lacks {error}") from None
        del self.manifest["mtdist_version"]
        self.checksums: dict[str, int] = self.manifest.pop("crc32")
        self.base_name: str | None = self.manifest.pop("base", None)
        """The name of the file beside this one that holds its frozen weights, if there is one."""
        if self.base_name is not None and not _BASE_NAME.fullmatch(self.base_name):
            raise DamagedCheckpointError(path, "it names no valid base")
        self._own_names = set(file.keys())

    @property
    def tensor_names(self) -> list[str]:
        return list(self.checksums)

    @property
    def tensors_digest(self) -> str:
        """A hash that is equal for two files exactly if they hold the same tensors."""
        return _compute_sha256(json.dumps(self.checksums, sort_keys=True))

    def read_tensor(self, name: str, *, is_mapped: bool = False) -> Tensor:
        """Read one tensor into memory, and verify its checksum.

        A tensor that `is_mapped` takes no memory of its own. It must not be kept for long, since
        the file may be overwritten.
        """
        stored_name = self._stored_names[name]
        is_in_base = self.base_name and stored_name not in self._own_names
        holder = self._base if is_in_base else self
        tensor: Tensor = holder._file.get_tensor(stored_name)
        tensor = tensor if is_mapped else tensor.clone()
        if _compute_crc32(tensor) != self.checksums[name]:
            raise DamagedCheckpointError(holder._path, f"{name} fails the checksum")
        return tensor

    def verify(self) -> None:
        """Check every tensor, with none of them in memory."""
        for name in self.checksums:
            self.read_tensor(name, is_mapped=True)

    @cached_property
    def _base(self) -> "Container":
        path = self._path.resolve().with_name(str(self.base_name))
        if not path.exists():
            detail = f"its frozen weights are in {self.base_name}, which is not beside it. Copy "
            raise DamagedCheckpointError(self._path, f"{detail}that too, or use checkpoint_best")
        return self._stack.enter_context(open_container(path))


@contextmanager
def open_container(path: Path) -> Iterator[Container]:
    """Open a checkpoint file. Any failure to read it, in the block too, becomes a `DataError`."""
    try:
        if is_pickled(path):
            raise DataError(f"{path} was saved by fairseq or torch, and not by mtdist.")
        # safetensors opens the name twice, and needs it in UTF-8. The descriptor's name always
        # leads to the same file, even if a run replaces the checkpoint meanwhile.
        with ExitStack() as stack:
            held = stack.enter_context(path.open("rb"))
            file = stack.enter_context(safe_open(f"/dev/fd/{held.fileno()}", "pt"))
            yield Container(file, path, stack)
    except IsADirectoryError:
        example = path / "checkpoint_best.safetensors"
        raise DataError(f"{path} is a folder. Name a checkpoint, such as {example}.") from None
    except OSError as error:
        raise DataError(f"Cannot read the checkpoint {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise DamagedCheckpointError(path, error) from None


def verify_container(path: Path) -> None:
    """Raise a DataError unless all tensors of the file pass their checksums."""
    with open_container(path) as file:
        file.verify()


def is_intact(path: Path) -> bool:
    try:
        verify_container(path)
    except DataError:
        return False
    return True


def _compute_crc32(tensor: Tensor) -> int:
    description = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    return zlib.crc32(_view_bytes(tensor), zlib.crc32(description.encode()))


def _view_bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data  # numpy has no bfloat16


def _compute_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
