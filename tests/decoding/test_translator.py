import shutil

import pytest
import torch

import mtdist
from mtdist.decoding.ensemble import Ensemble
from mtdist.decoding.searcher import Searcher
from tests.support.decoding import column, run
from tests.support.golden import convert

SHORT = ("--max-len-b", 12)


@pytest.fixture
def checkpoint(unbroken, tmp_path):
    """By itself, far from its data-bin."""
    return shutil.copy(unbroken / "checkpoint_last.safetensors", tmp_path / "model")


def test_plain_text_gives_what_generate_gives(checkpoint, toy_bin, toy_text):
    generated = column(run("generate", toy_bin, "--path", checkpoint, *SHORT), "D")
    translated = run("translate", checkpoint, *SHORT, "-i", toy_text / "test.en")
    assert translated == [generated[index] for index in range(20)]
    assert "\u2581" not in "".join(translated)


def test_one_line_out_for_each_line_in(checkpoint, processes, tmp_path):
    lines = ["A dog.", "", "  ", "A\u2028dog\r.", "\u732b", "dog " * 2000, "A dog."]
    (tmp_path / "in.txt").write_bytes("\r\n".join(lines).encode())
    flags = ("-i", "in.txt", "-o", "out.txt", "--buffer-size", 3, "--min-len", 3, *SHORT)
    result = processes.mtdist("translate", checkpoint, *flags, env={"LC_ALL": "C"}).finish()
    output = (tmp_path / "out.txt").read_text().split("\n")[:-1]
    assert [bool(line) for line in output] == [True, False, False, True, True, True, True]
    assert output[0] == output[-1]
    assert "source tokens" not in result.stderr
    assert "may be missing or untranslated (line 5)" in result.stderr


def test_a_line_that_may_not_be_split_is_cut_with_a_warning(checkpoint, caplog):
    translator = mtdist.Translator(checkpoint, no_sentence_split=True, beam=1, max_len_b=2)
    translator.translate(["A dog.", "dog " * 2000])
    assert "1 of 2 sentences are cut to the limit of 1024 source tokens" in caplog.text
    assert "the model's --max-source-positions (line 2)" in caplog.text


def test_odd_spaces_that_the_model_never_saw_are_folded(checkpoint, monkeypatch):
    sources = []
    search = Searcher.search_segments
    monkeypatch.setattr(
        Searcher, "search_segments", lambda s, x, *rest: sources.extend(x) or search(s, x, *rest)
    )
    mtdist.Translator(checkpoint, max_len_b=2).translate(
        ["The dog sees.", "The\u00a0dog\u3000sees."]
    )
    assert sources[0] == sources[1]


def test_bad_input_leaves_the_output_file_as_it_was(checkpoint, processes, tmp_path):
    (tmp_path / "out.txt").write_text("earlier\n")
    flags = ("-o", "out.txt", "--buffer-size", 1, *SHORT)
    result = processes.mtdist("translate", checkpoint, *flags, stdin=b"A dog.\ncaf\xe9\n").finish(3)
    assert "line 2: not valid utf-8" in result.stderr
    assert (tmp_path / "out.txt").read_text() == "earlier\n"
    assert "The first line is in out.txt.unfinished" in result.stderr


def test_the_python_api(golden, tmp_path):
    random_state = torch.get_rng_state()
    path = convert(golden / "a", tmp_path / "model")
    torch.set_rng_state(random_state)
    translator = mtdist.Translator(path, beam=4, remove_bpe="sentencepiece", cpu=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    source = (golden / "text" / "test.spm.en").read_text().splitlines()[3]
    generated = (golden / "a" / "generate.beam4.nbest4.detok.txt").read_text().splitlines()
    wanted = next(line for line in generated if line.startswith("D-3\t")).split("\t")[-1]
    assert translator.translate(iter([source, ""])) == [wanted, ""]
    assert translator.translate([]) == []
    with pytest.raises(mtdist.ConfigError, match="Did you mean 'beam'"):
        mtdist.Translator(path, beams=4)


def test_a_fairseq_model_translates_raw_text(golden, tmp_path):
    raw = (golden / "text" / "test.en").read_text().splitlines()
    generated = (golden / "a" / "generate.beam4.nbest4.detok.txt").read_text().splitlines()
    wanted = list(column(generated, "D").values())
    model, data = golden / "a" / "checkpoint_last.pt", golden / "a" / "data-bin"
    options = {"beam": 4, "bpe": "sentencepiece", "sentencepiece_model": golden / "spm.model"}
    assert mtdist.Translator(model, data=data, **options).translate(raw) == wanted

    with pytest.raises(mtdist.DataError, match="holds no dictionaries"):
        mtdist.Translator(model)
    for file in (model, *data.glob("dict.*.txt")):
        shutil.copy(file, tmp_path)
    (tmp_path / "in").write_text("\n".join(raw[:3]))
    flags = ("-s en --beam 4 --spm-model", golden / "spm.model")
    assert run("translate", tmp_path / model.name, "-i", tmp_path / "in", *flags) == wanted[:3]


def test_text_that_is_not_split_as_in_training_gets_one_warning(golden, caplog):
    folder = golden / "a"
    translator = mtdist.Translator(folder / "checkpoint_last.pt", data=folder / "data-bin", beam=1)
    translator.translate((golden / "text" / "test.spm.en").read_text().splitlines()[:5])
    assert "unknown" not in caplog.text
    for _ in range(2):
        translator.translate((golden / "text" / "test.en").read_text().splitlines()[:5])
    assert caplog.text.count("tokens are unknown to the model") == 1


def test_the_wrong_direction_is_refused(checkpoint):
    with pytest.raises(mtdist.DataError, match="translates en-xx"):
        mtdist.Translator(checkpoint, source_lang="xx")


def test_arguments_of_the_wrong_kind_are_named(checkpoint):
    translator = mtdist.Translator(checkpoint)
    for sentences in ("A dog.", b"A dog.", None, 3):
        with pytest.raises(TypeError, match="takes a list of sentences, not"):
            translator.translate(sentences)
    for sentence in (None, b"A dog.", float("nan"), ["A", "dog"]):
        with pytest.raises(TypeError, match=r"sentences\[1\] should be a str, not"):
            translator.translate(["A dog.", sentence])
    with pytest.raises(mtdist.DataError, match=r"sentences\[0\] holds .*no character"):
        translator.translate(["caf\udce9"])
    for path in (None, [checkpoint]):
        with pytest.raises(TypeError, match="checkpoint should be a path"):
            mtdist.Translator(path)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("--max-len-b 4 --min-len 4", "--max-len-b 4"),
        ("--max-len-a 0.1 --max-len-b 2 --min-len 9", "--max-len-a 0.1 times the source's length"),
        ("--max-len-b 999 --min-len 999", "the model's --max-target-positions 9"),
    ],
)
def test_a_cut_translations_warning_names_its_line_and_its_limit(
    checkpoint, tmp_path, monkeypatch, caplog, flags, limit
):
    def with_few_positions(ensemble, models, create=Ensemble.__init__):
        create(ensemble, models)
        ensemble.max_target_positions = 9

    monkeypatch.setattr(Ensemble, "__init__", with_few_positions)
    (tmp_path / "in").write_text("\n\n\n\nA dog.\nThe dog.\n")
    run("translate", checkpoint, "--buffer-size 3 -i", tmp_path / "in", flags)
    (warning,) = caplog.messages
    assert f"which is {limit}" in warning
    assert warning.endswith("(lines 5, 6).")


def test_raw_text_is_split_by_the_subword_model_beside_a_fairseq_model(golden, tmp_path):
    for file in (*golden.glob("a/data-bin/dict.*"), golden / "a" / "checkpoint_last.pt"):
        shutil.copy(file, tmp_path)
    raw = (golden / "text" / "test.en").read_text().splitlines()[:3]
    (tmp_path / "in").write_text("\n".join(raw))
    model, options = tmp_path / "checkpoint_last.pt", {"source_lang": "en", "beam": 1}
    wanted = mtdist.Translator(model, spm_model=golden / "spm.model", **options).translate(raw)
    shutil.copy(golden / "spm.model", tmp_path)
    flags = ("--path", model, "-s en --beam 1 -i", tmp_path / "in")
    assert mtdist.Translator(model, **options).translate(raw) == wanted
    assert run("translate", *flags) == wanted
    assert list(column(run("interactive", *flags), "D").values()) == wanted
