"""Every format that a release has written still loads, translates and resumes.

A folder in formats/ is never made again. It holds a checkpoint from the middle of an epoch, its
data, and what that version of mtdist went on to do with it.
"""

import json
import shutil
from pathlib import Path

import pytest

from mtdist import Translator
from mtdist.checkpoint.file import FORMAT_VERSION
from tests.support.runs import records


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def kept(request, tmp_path):
    folder = Path(__file__).parent / "formats" / str(request.param)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return json.loads((folder / "expected.json").read_text())


def test_it_translates_as_it_did(kept, tmp_path):
    translator = Translator(tmp_path / "checkpoints" / "checkpoint_last.safetensors", cpu=True)
    assert translator.translate(kept["translations"]) == list(kept["translations"].values())


def test_it_resumes_as_it_did(kept, processes):
    processes.mtdist("train", "--config", "config.yaml").finish()
    for event in ("train_inner", "train", "valid"):
        found = records(processes.folder / "checkpoints", event)
        for record, expected in zip(found, kept[event], strict=True):
            assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-4)
