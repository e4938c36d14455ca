"""This test opens a LoRA run with new tokens, as checkpoint format 2 first stored it."""

import shutil

import pytest

from mtdist import Translator
from tests.checkpoint.conftest import FORMATS
from tests.support.runs import records


def test_a_stored_lora_run_translates_and_resumes(in_process, tmp_path):
    shutil.copytree(FORMATS / "2/lora", tmp_path, dirs_exist_ok=True)
    translator = Translator(
        tmp_path / "checkpoints/checkpoint_last.safetensors", beam=1, max_len_b=5
    )
    ((best,),) = translator.translate_nbest(["The dog sees a cat."], 1)
    assert best == (
        "versulon versulon versulon versulon versulon",
        pytest.approx(-2.79981, abs=1e-4),
    )
    flags = "pairs.tsv -s en -t xx --precision fp32 --max-update 4 --lr 0.01 --valid-size 4"
    assert "has changed" not in in_process.train(*flags.split()).finish().output
    assert [start["num_updates"] for start in records(tmp_path / "checkpoints", "start")] == [3]
