import pytest
from sacrebleu import corpus_bleu

from mtdist import DataError
from mtdist.config.decoding import GenerateConfig
from mtdist.config.flags import parse_flags
from mtdist.decoding.generate import generate
from tests.support.golden import convert


def run(data, checkpoint, flags=""):
    arguments = [str(data), "--cpu", "--path", str(checkpoint), *flags.split()]
    return list(generate(parse_flags(GenerateConfig, "generate", arguments)))


def by_label(lines):
    fields = {}
    for label, *rest in (line.split("\t") for line in lines if "\t" in line):
        fields.setdefault(label, []).append(rest)
    return fields


@pytest.mark.parametrize(
    ("model", "flags", "file"),
    [
        ("a", "--beam 1", "beam1"),
        ("a", "--beam 4", "beam4"),
        ("a", "--beam 4 --lenpen 0.6", "beam4.lenpen0.6"),
        ("a", "--beam 4 --nbest 4 --remove-bpe sentencepiece", "beam4.nbest4.detok"),
        ("b", "--beam 1", "beam1"),
        ("b", "--beam 4 --batch-size 7", "beam4"),
        ("b", "--beam 4 --lenpen 0.6", "beam4.lenpen0.6"),
    ],
)
def test_lines_equal_fairseqs(golden, tmp_path, model, flags, file):
    found = run(golden / model / "data-bin", convert(golden / model, tmp_path / "model"), flags)
    expected = (golden / model / f"generate.{file}.txt").read_text().splitlines()
    ours, theirs = by_label(found), by_label(expected)
    assert ours.keys() == theirs.keys()
    for label in theirs:
        for mine, wanted in zip(ours[label], theirs[label], strict=True):
            if label[0] != "P":
                assert mine.pop() == wanted.pop(), label
            numbers = [[float(x) for x in " ".join(fields).split()] for fields in (mine, wanted)]
            assert numbers[0] == pytest.approx(numbers[1], abs=2e-4), label


def test_the_score_is_sacrebleus_on_the_plain_text(unbroken, toy_bin, toy_text):
    lines = run(toy_bin, unbroken / "checkpoint_last.pt", "--max-len-b 20")
    fields = by_label(lines)
    references = (toy_text / "test.xx").read_text().splitlines()
    assert [fields[f"T-{i}"][0][0] for i in range(20)] == references
    hypotheses = [fields[f"D-{i}"][0][1] for i in range(20)]
    assert lines[-1] == f"Generate test with beam=5: {corpus_bleu(hypotheses, [references])}"
    assert "nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|version:" in lines[-2]
    assert run(toy_bin, unbroken / "checkpoint_last.pt", "--max-len-b 20 --quiet") == lines[-2:]


def test_a_score_over_subwords_is_labelled(golden, tmp_path, caplog):
    run(golden / "a" / "data-bin", convert(golden / "a", tmp_path / "model"), "--beam 1")
    assert "not comparable: it counts subwords" in caplog.text


def test_data_with_other_ids_is_refused(golden, tmp_path):
    checkpoint = convert(golden / "a", tmp_path / "model")
    with pytest.raises(DataError, match=r"different \[en\] dictionaries: id 4 is"):
        run(golden / "b" / "data-bin", checkpoint)
    with pytest.raises(DataError, match="translates en-de, but the data is de-en"):
        run(golden / "a" / "data-bin", checkpoint, "-s de -t en")
