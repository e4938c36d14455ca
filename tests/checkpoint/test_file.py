import functools
import operator
import os
import re
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mtdist.checkpoint.container
from mtdist import DataError
from mtdist.checkpoint.container import DamagedCheckpointError, open_container, write_container
from mtdist.checkpoint.file import (
    Checkpoint,
    Score,
    UnknownFeatureError,
    read_checkpoint,
    serialize_checkpoint,
    verify_checkpoint,
    write_checkpoint,
)
from mtdist.checkpoint.folder import SaveFolder
from mtdist.checkpoint.names import BEST, LAST, PREVIOUS
from mtdist.config.options import flatten
from mtdist.text.dictionary import Dictionary
from mtdist.text.tokenizer import LanguagePair, Tokenizer
from mtdist.training.train_state import TrainState
from tests.support.models import random_model
from tests.support.runs import last_checkpoint


def test_a_round_trip_keeps_everything(unbroken, tmp_path):
    saved = last_checkpoint(unbroken)
    write_checkpoint(saved, tmp_path / "copy")
    copy = read_checkpoint(tmp_path / "copy", for_training=True)
    assert verify_checkpoint(tmp_path / "copy") == verify_checkpoint(unbroken / f"{LAST}.pt")
    assert (copy.model_config, copy.training.train_state) == (
        saved.model_config,
        saved.training.train_state,
    )
    assert copy.tokenizer.target.dictionary == saved.tokenizer.target.dictionary
    model = copy.build_model()
    assert model.decoder.output_projection.weight is model.encoder.embed_tokens.weight
    torch.testing.assert_close(dict(model.named_parameters()), saved.weights, rtol=0, atol=0)
    (tmp_path / "plain").touch()
    assert (tmp_path / "copy").stat().st_mode == (tmp_path / "plain").stat().st_mode


SWITCHES = [name for name, value in flatten(random_model().config).items() if value is False]
SYMBOLS = st.text(st.characters(codec="utf-8", exclude_categories=["Z", "Cc"]), min_size=1)


@settings(max_examples=40)
@given(
    switches=st.dictionaries(st.sampled_from(SWITCHES), st.booleans()),
    layers=st.integers(1, 3),
    symbols=st.lists(SYMBOLS, min_size=1, max_size=9, unique=True),
    train_state=st.from_type(TrainState),
    score=st.none() | st.builds(Score, value=st.floats(allow_nan=False)),
)
def test_any_checkpoint_comes_back_bit_for_bit(
    tmp_path_factory, switches, layers, symbols, train_state, score
):
    dictionary = Dictionary((symbol, 1) for symbol in symbols)
    model = random_model(len(dictionary), decoder_layers=layers, **switches)
    # Every bit pattern, infinities and NaNs among them.
    weights, optimizer = (
        {
            prefix + name: torch.randint(-(2**31), 2**31, p.shape, dtype=torch.int32).view(
                torch.float32
            )
            for name, p in model.named_parameters()
        }
        for prefix in ("", "exp_avg.")
    )
    training = train_state.to_resume_state("run", {"lr": [0.1]}, optimizer, score)
    files = {f"{side}.dictionary": dictionary.as_text().encode() for side in ("source", "target")}
    tokenizer = Tokenizer.from_files([LanguagePair("a", "b")], files, "test")
    path = tmp_path_factory.getbasetemp() / "round-trip"
    write_checkpoint(Checkpoint(model.config, tokenizer, weights, training), path)

    found = read_checkpoint(path, for_training=True)
    assert (found.model_config, found.tokenizer) == (model.config, tokenizer)
    assert (verify_checkpoint(path).stage, found.training.score) == (train_state.stage, score)
    assert repr(TrainState.from_values(found.training.train_state)) == repr(train_state)
    for mine, theirs in ((found.weights, weights), (found.training.optimizer, optimizer)):
        assert {n: t.numpy().tobytes() for n, t in mine.items()} == {
            n: t.numpy().tobytes() for n, t in theirs.items()
        }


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


def test_a_path_need_not_be_utf_8(unbroken, tmp_path):
    path = shutil.copy(unbroken / f"{LAST}.pt", tmp_path / os.fsdecode(b"caf\xe9.pt"))
    assert verify_checkpoint(path).num_updates == 24


def test_a_file_that_a_run_replaces_while_it_is_opened_is_read_whole(
    unbroken, tmp_path, monkeypatch
):
    path = shutil.copy(unbroken / f"{PREVIOUS}.safetensors", tmp_path / "file")
    newer = shutil.copy(unbroken / f"{LAST}.safetensors", tmp_path / "newer")
    map_file = torch.UntypedStorage.from_file

    def replace_and_map(*arguments, **options):
        newer.replace(path)
        return map_file(*arguments, **options)

    monkeypatch.setattr(torch.UntypedStorage, "from_file", replace_and_map)
    assert verify_checkpoint(path).num_updates == 16


def test_a_newer_format_is_refused(unbroken, tmp_path, monkeypatch):
    checkpoint = last_checkpoint(unbroken)
    with monkeypatch.context() as future:
        future.setattr(mtdist.checkpoint.container, "FORMAT_VERSION", 3)
        write_checkpoint(checkpoint, tmp_path / "newer")
    with pytest.raises(DataError, match=r"format 3.*Upgrade mtdist"):
        read_checkpoint(tmp_path / "newer")


@pytest.mark.parametrize("version", [b"0", b"1"])
def test_a_changed_format_number_is_noticed(unbroken, tmp_path, version):
    content = (unbroken / f"{LAST}.pt").read_bytes()
    (tmp_path / "file").write_bytes(content.replace(b'_format":"2', b'_format":"' + version))
    with pytest.raises(DamagedCheckpointError):
        verify_checkpoint(tmp_path / "file")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64, torch.uint8])
def test_the_container_holds_and_verifies_any_dtype(tmp_path, dtype):
    tensors = {
        "matrix": torch.arange(6).view(2, 3).to(dtype),
        "scalar": torch.ones((), dtype=dtype),
    }
    write_container(path := tmp_path / "file", {}, tensors)
    with open_container(path) as file:
        found = {name: file.read_tensor(name) for name in file.tensor_names}
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    with pytest.raises(DamagedCheckpointError, match="scalar fails"), open_container(path) as file:
        file.read_tensor("scalar")


def write_with_addition(folder, path, key, value):
    """Copy the last checkpoint with one more tensor, or one more value at a dotted manifest key."""
    manifest, tensors = serialize_checkpoint(last_checkpoint(folder))
    if torch.is_tensor(value):
        tensors[key] = value
    else:
        *sections, name = key.split(".")
        functools.reduce(operator.getitem, sections, manifest)[name] = value
    write_container(path, manifest, tensors)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.kind", "future", "a model of kind 'future'"),
        ("model.base", {"sha256": "00"}, "the model field 'base'"),
        ("model.adapter", {"r": 8}, "the model field 'adapter'"),
        ("model.config.rotary", True, "the model option 'rotary'"),
        ("tokenizer.kind", "future", "a tokenizer of kind 'future'"),
        ("tokenizer.config", {}, "the tokenizer field 'config'"),
        ("anything", 1, "the section 'anything'"),
        ("adapter.lora_A", torch.ones(1), "the tensor 'adapter.lora_A'"),
        ("model_files.config.json", torch.ones(1).byte(), "the tensor 'model_files.config.json'"),
        ("tokenizer.vocab.json", torch.ones(1).byte(), "the tokenizer file 'vocab.json'"),
        ("model.frozen", torch.ones(1).bfloat16(), "weights of type 'torch.bfloat16'"),
    ],
)
def test_a_model_with_an_unknown_part_is_refused_but_not_taken_for_damaged(
    unbroken, tmp_path, key, value, message
):
    write_with_addition(unbroken, path := tmp_path / "file", key, value)
    with pytest.raises(UnknownFeatureError, match=f"{message}.* Upgrade mtdist"):
        read_checkpoint(path)
    assert verify_checkpoint(path).num_updates == 24


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("run.choices", {"lr": [0.1]}),
        ("run.train_state.average_decay", 0.9),
        ("run.train_state.plan.sampling_temperature", 5),
        ("optimizer.future.weight", torch.ones(1)),
    ],
)
def test_a_run_with_an_unknown_part_translates_but_does_not_resume(
    unbroken, in_process, key, value
):
    folder = shutil.copytree(unbroken, in_process.folder / "run", symlinks=True)
    write_with_addition(unbroken, path := folder / f"{LAST}.safetensors", key, value)
    assert read_checkpoint(path).weights
    error = in_process.alone().finish(3).stderr
    assert re.search(rf"{key.rpartition('.')[2]}', which mtdist .* Upgrade mtdist", error)


def test_fairseqs_file_makes_way_for_a_link_and_is_kept(unbroken, tmp_path):
    for content in (1, 2):
        (tmp_path / f"{LAST}.pt").unlink(missing_ok=True)
        torch.save(content, tmp_path / f"{LAST}.pt")
        SaveFolder(tmp_path).save(last_checkpoint(unbroken), [])
    assert (tmp_path / f"{LAST}.pt").is_symlink()
    assert [torch.load(tmp_path / f"{LAST}.fairseq{n}.pt") for n in ("", 1)] == [1, 2]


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
    folder.get_path(LAST).write_bytes(b"cut short")
    assert folder.verify_and_repair(LAST) == verify_checkpoint(folder.get_path(PREVIOUS))
    assert verify_checkpoint(folder.get_path(LAST)).num_updates == 16
    assert (folder.path / f"{LAST}.damaged").read_bytes() == b"cut short"


def test_a_copied_pt_link_is_enough_to_resume_from(unbroken, tmp_path):
    shutil.copy(unbroken / f"{LAST}.pt", tmp_path)
    assert SaveFolder(tmp_path).verify_and_repair(LAST).num_updates == 24
    assert (tmp_path / f"{LAST}.pt").is_symlink()
