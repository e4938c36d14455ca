import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mtdist.checkpoint.file
from mtdist import DataError
from mtdist.checkpoint.file import read_checkpoint, verify_checkpoint, write_checkpoint
from mtdist.checkpoint.folder import BEST, LAST, PREVIOUS, SaveFolder
from tests.support.runs import last_checkpoint


def test_a_round_trip_keeps_everything(unbroken, tmp_path):
    saved = last_checkpoint(unbroken)
    write_checkpoint(saved, tmp_path / "copy")
    copy = read_checkpoint(tmp_path / "copy", for_training=True)
    assert verify_checkpoint(tmp_path / "copy") == verify_checkpoint(unbroken / f"{LAST}.pt")
    assert (copy.model_config, copy.training.progress) == (
        saved.model_config,
        saved.training.progress,
    )
    assert copy.vocabularies.target.dictionary == saved.vocabularies.target.dictionary
    model = copy.build_model()
    assert model.decoder.output_projection.weight is model.encoder.embed_tokens.weight
    torch.testing.assert_close(dict(model.named_parameters()), saved.weights, rtol=0, atol=0)
    (tmp_path / "plain").touch()
    assert (tmp_path / "copy").stat().st_mode == (tmp_path / "plain").stat().st_mode


@settings(max_examples=200)
@given(data=st.data())
def test_any_flipped_bit_or_cut_is_noticed(unbroken, tmp_path_factory, data):
    content = bytearray((unbroken / f"{LAST}.pt").read_bytes())
    header_end = 8 + int.from_bytes(content[:8], "little")
    position = data.draw(st.integers(0, header_end) | st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        content[position] ^= 1 << data.draw(st.integers(0, 7))
    else:
        del content[position:]
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content)
    with pytest.raises(DataError):
        verify_checkpoint(path)


def test_a_newer_format_is_refused(unbroken, tmp_path, monkeypatch):
    checkpoint = last_checkpoint(unbroken)
    with monkeypatch.context() as future:
        future.setattr(mtdist.checkpoint.file, "FORMAT_VERSION", 2)
        write_checkpoint(checkpoint, tmp_path / "newer")
    with pytest.raises(DataError, match=r"format 2.*Upgrade mtdist"):
        read_checkpoint(tmp_path / "newer")


def test_a_pickle_is_neither_loaded_nor_overwritten(tmp_path):
    torch.save({"model": {}}, tmp_path / f"{LAST}.pt")
    with pytest.raises(DataError, match="saved by fairseq or torch"):
        read_checkpoint(tmp_path / f"{LAST}.pt")
    with pytest.raises(DataError, match="neither resumes nor overwrites"):
        SaveFolder(tmp_path).claim("job")


def test_a_save_that_fails_changes_nothing(unbroken, tmp_path, monkeypatch):
    folder = SaveFolder(shutil.copytree(unbroken, tmp_path / "run", symlinks=True))
    before = {path.name: path.read_bytes() for path in folder.path.iterdir()}

    def fill_the_disk(source, destination):
        destination.write_bytes(b"the start")
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(shutil, "copyfile", fill_the_disk)
    with pytest.raises(DataError, match="No space left"):
        folder.save(last_checkpoint(unbroken), [BEST])
    assert {path.name: path.read_bytes() for path in folder.path.iterdir()} == before


def test_damage_is_set_aside_and_never_replaces_the_previous_checkpoint(unbroken, tmp_path):
    folder = SaveFolder(shutil.copytree(unbroken, tmp_path / "run", symlinks=True))
    folder.file(LAST).write_bytes(b"cut short")
    assert folder.inspect(LAST) == verify_checkpoint(folder.file(PREVIOUS))
    assert verify_checkpoint(folder.file(LAST)).num_updates == 16
    assert (folder.path / f"{LAST}.damaged").read_bytes() == b"cut short"


def test_a_copied_pt_link_is_enough_to_resume_from(unbroken, tmp_path):
    shutil.copy(unbroken / f"{LAST}.pt", tmp_path)
    assert SaveFolder(tmp_path).inspect(LAST).num_updates == 24
    assert (tmp_path / f"{LAST}.pt").is_symlink()
