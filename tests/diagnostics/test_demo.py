"""This test checks where `mtdist demo` writes. tests/test_package.py runs the whole demo."""

import pytest

from mtdist.diagnostics import demo


@pytest.mark.parametrize("own", ["notes.txt", "text/train.en", "cache/x", "node1"])
def test_it_takes_a_new_folder_if_a_name_of_its_own_is_in_use(tmp_path, monkeypatch, own):
    def stop(folder, *_):
        raise KeyboardInterrupt(folder)

    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text("mine")
    monkeypatch.setattr(demo, "_SPLIT_SIZES", {"train": 1})
    monkeypatch.setattr(demo, "_run_commands", stop)
    with pytest.raises(KeyboardInterrupt) as stopped:
        demo.run_demo(tmp_path)
    (folder,) = stopped.value.args
    assert (folder if own == "notes.txt" else folder.parent) == tmp_path
    assert (folder / "text/train.en").exists()
    assert (tmp_path / own).read_text() == "mine"
