"""This module makes a CPU compute as a GPU does: on padded sentences, with torch's own kernels."""

import pytest

from mtdist.model.cpu import library
from mtdist.model.native import packing


def remove_kernels(monkeypatch):
    monkeypatch.setattr(library, "_load_library", lambda dtype: None)


def compute_as_a_gpu(monkeypatch=None):
    monkeypatch = monkeypatch or pytest.MonkeyPatch()
    remove_kernels(monkeypatch)
    monkeypatch.setattr(packing, "_pads_sentences", lambda device: True)
