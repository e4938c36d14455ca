import pytest
import torch

from mtdist.model.cpu import library
from mtdist.model.cpu.norms import LayerNorm


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Return a folder with one tiny source in the kernels' place, and use an empty cache."""
    folder = tmp_path / "source files"
    folder.mkdir()
    (folder / "answer.cpp").write_text('extern "C" int answer() { return 1; }')
    monkeypatch.setattr(library, "_SOURCES", folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    library._load_library.cache_clear()
    yield folder
    library._load_library.cache_clear()


def test_a_library_is_built_once_for_each_source_and_dtype(sources):
    first = library._build_library(torch.float32)
    inode = first.stat().st_ino
    assert library._build_library(torch.float32).stat().st_ino == inode
    assert library._build_library(torch.bfloat16) != first
    (sources / "answer.cpp").write_text('extern "C" int answer() { return 2; }')
    assert library._load_library(torch.float32).answer() == 2
    assert [path.suffix for path in first.parent.parent.glob("*/*")] == [".so"] * 3


@pytest.mark.usefixtures("sources")
def test_a_damaged_library_is_built_again():
    path = library._build_library(torch.float32)
    path.write_bytes(path.read_bytes()[:5000])
    assert library._load_library(torch.float32).answer() == 1


@pytest.mark.parametrize("obstacle", ["no compiler", "failing compiler", "no cache"])
def test_without_a_build_torch_computes_and_the_log_says_why_once(
    sources, tmp_path, monkeypatch, caplog, obstacle
):
    if obstacle == "no cache":
        (tmp_path / "cache").touch()
    else:
        monkeypatch.setenv("PATH", str(tmp_path))
    if obstacle == "failing compiler":
        (tmp_path / "g++").write_text("#!/bin/sh\necho too old >&2; exit 1")
        (tmp_path / "g++").chmod(0o755)
    x = torch.randn(3, 8)
    for _ in range(2):
        torch.testing.assert_close(LayerNorm(8)(x), torch.layer_norm(x, [8]))
    (message,) = caplog.messages
    assert {"no compiler": "'g++'", "no cache": str(tmp_path)}.get(obstacle, "too old") in message
