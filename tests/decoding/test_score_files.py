import gzip
import sys

import pytest

from mtdist import ConfigError, DataError
from tests.support.decoding import column, run

CHINESE = (
    ["一只狗在海滩上奔跑。", "两个男人在街上看书。"],
    ["一只狗在草地上奔跑。", "两个男人在街上看报。"],
)


@pytest.fixture
def files(tmp_path):
    def write(hypotheses, references):
        for name, lines in (("sys", hypotheses), ("ref", references)):
            (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return "--sys", tmp_path / "sys", "--ref", tmp_path / "ref"

    return write


@pytest.mark.parametrize(
    ("file", "flags", "caveat"),
    [("beam4", "", "it counts subwords"), ("beam4.nbest4.detok", "--sacrebleu", "1 unknown")],
)
def test_h_and_t_lines_get_fairseqs_score(golden, files, caplog, file, flags, caveat):
    lines = (golden / "a" / f"generate.{file}.txt").read_text().splitlines()
    first, score = run("score", *files(*(column(lines, kind).values() for kind in "HT")), flags)
    assert first.startswith("Namespace(sys=")
    assert lines[-1] == f"Generate test with beam=4: {score}"
    assert caveat in caplog.text


def test_order_case_and_sentences(files):
    pair = files(["a b C d <unk>", ""], ["a b c d <unk> f", "g"])
    assert run("score", *pair, "--order 2")[1:] == [
        "BLEU2 = 29.93, 50.0/25.0 (BP=0.846, ratio=0.857, syslen=6, reflen=7)"
    ]
    assert run("score", *pair, "--order 2 --ignore-case --sentence-bleu")[1:] == [
        "0 BLEU2 = 65.50, 80.0/80.0 (BP=0.819, ratio=0.833, syslen=5, reflen=6)",
        "1 BLEU2 = 0.00, 0.0/100.0 (BP=1.000, ratio=1.000, syslen=1, reflen=1)",
    ]


def test_text_is_read_as_everywhere_else(files, processes, tmp_path):
    pair = files(["a b c d", "é f g h"], ["a b c d", "é f g i"])
    expected = run("score", *pair)[-1]
    (tmp_path / "ref").write_bytes(gzip.compress("a b\u2028c d\r\né f g i".encode("utf-16")))
    piped = processes.mtdist("score", "-r", "ref", stdin="\ufeffa b\rc d\né f g h\n".encode())
    assert piped.finish().stdout.splitlines()[-1] == expected


def test_accents_that_are_spelled_unlike_get_a_warning(files, caplog):
    run("score", *files(["Ma\u0308nner"], ["Ma\u0308nner"]))
    assert not caplog.text
    run("score", *files(["Ma\u0308nner"], ["M\u00e4nner"]))
    assert "Normalise both" in caplog.text


def test_files_that_do_not_line_up_are_refused(files):
    with pytest.raises(DataError, match=r"sys has 1 lines, but --ref .*ref has 2"):
        run("score", *files(["a"], ["a", "b"]))
    with pytest.raises(DataError, match="nothing to score"):
        run("score", *files([], []))
    with pytest.raises(ConfigError, match="neither --sentence-bleu"):
        run("score", *files([], []), "--sacrebleu --sentence-bleu")


def test_chinese_gets_the_score_of_the_sacrebleu_command(files, processes):
    command = (sys.executable, "-m", "sacrebleu", "ref", "-i", "sys", "-l", "en-zh", "-b", "-w", 2)
    pair = files(*CHINESE)
    expected = processes.start(*command).finish().stdout.strip()
    assert float(expected) > 50
    for flags in ("-t zh", "-t zh_CN", "--sacrebleu-tokenizer zh"):
        assert run("score", *pair, "--sacrebleu", flags)[-1].startswith(f"BLEU = {expected} ")
