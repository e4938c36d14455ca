"""This module tells checkpoints from other files by their first bytes. It imports no torch."""

from pathlib import Path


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
