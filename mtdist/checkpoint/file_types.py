"""This module tells checkpoints and pretrained models from other files. It imports no torch."""

import os
import re
from pathlib import Path

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")
_FILE_SUFFIXES = (".pt", ".safetensors", ".bin", ".txt")


def is_pretrained(path: Path) -> bool:
    """Return whether `path` is a Hugging Face folder, or stands for a model on the hub."""
    return is_hub_name(path) or os.path.isfile(path / "config.json")  # noqa: PTH113


def is_hub_name(path: Path) -> bool:
    """Return whether `path` reads as OWNER/NAME. A mistyped file of the user's is not sent out."""
    return (
        bool(_HUB_NAME.fullmatch(str(path)))
        and path.suffix not in _FILE_SUFFIXES
        and not os.path.lexists(path.parent)
    )


def is_pickled(path: Path) -> bool:
    """Return whether `torch.save` wrote the file, as it writes fairseq's checkpoints."""
    head = _read_head(path)
    return not _is_safetensors(head) and head.startswith((b"PK\x03\x04", b"\x80\x02"))


def is_checkpoint(path: Path) -> bool:
    """Return whether the file starts as a checkpoint of mtdist's or of fairseq's does."""
    return _is_safetensors(_read_head(path)) or is_pickled(path)


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)


def _is_safetensors(head: bytes) -> bool:
    return head[4:] == b"\0\0\0\0{"  # the length of a JSON header, and its start
