"""This module stores a JSON manifest and named tensors in a safetensors file, with checksums."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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


class DamagedCheckpointError(DataError):
    """A file fails its checksums, or is not a checkpoint at all."""

    def __init__(self, path: Path, detail: object) -> None:
        super().__init__(f"{path} is damaged, or is not a checkpoint: {detail}.")


def write_container(path: Path, manifest: Values, tensors: Mapping[str, Tensor]) -> None:
    """Write the manifest and the tensors, which may have any dtype, with their checksums."""
    stored = {name: tensors[name].detach().cpu().contiguous() for name in sorted(tensors)}
    checksums = {name: _compute_crc32(tensor) for name, tensor in stored.items()}
    text = json.dumps({"mtdist_version": __version__, **manifest, "crc32": checksums})
    metadata = {
        "mtdist_format": str(FORMAT_VERSION),
        "manifest": text,
        "sha256": _compute_sha256(text),
    }
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask
    try:
        safetensors.torch.save_file(stored, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


class Container:
    """This class reads an open checkpoint file of any format, as if it had the current one."""

    def __init__(self, file: Any, path: Path) -> None:
        self._file, self._path = file, path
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
        self._checksums: dict[str, int] = self.manifest.pop("crc32")

    @property
    def tensor_names(self) -> list[str]:
        return list(self._checksums)

    @property
    def tensors_digest(self) -> str:
        """A hash that is equal for two files exactly if they hold the same tensors."""
        return _compute_sha256(json.dumps(self._checksums, sort_keys=True))

    def read_tensor(self, name: str) -> Tensor:
        """Read one tensor into memory, and verify its checksum."""
        # Without the copy, the tensor would stay mapped to a file that may later be overwritten.
        tensor: Tensor = self._file.get_tensor(self._stored_names[name]).clone()
        if _compute_crc32(tensor) != self._checksums[name]:
            raise DamagedCheckpointError(self._path, f"{name} fails the checksum")
        return tensor


@contextmanager
def open_container(path: Path) -> Iterator[Container]:
    """Open a checkpoint file. Any failure to read it, in the block too, becomes a `DataError`."""
    try:
        if is_pickled(path):
            raise DataError(f"{path} was saved by fairseq or torch, and not by mtdist.")
        # safetensors opens the name twice, and needs it in UTF-8. The descriptor's name always
        # leads to the same file, even if a run replaces the checkpoint meanwhile.
        with path.open("rb") as held, safe_open(f"/dev/fd/{held.fileno()}", "pt") as file:
            yield Container(file, path)
    except IsADirectoryError:
        example = path / "checkpoint_best.safetensors"
        raise DataError(f"{path} is a folder. Name a checkpoint, such as {example}.") from None
    except OSError as error:
        raise DataError(f"Cannot read the checkpoint {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise DamagedCheckpointError(path, error) from None


def _compute_crc32(tensor: Tensor) -> int:
    description = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    content = tensor.reshape(-1).view(torch.uint8).numpy()  # as bytes, since numpy has no bfloat16
    return zlib.crc32(content.data, zlib.crc32(description.encode()))


def _compute_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
