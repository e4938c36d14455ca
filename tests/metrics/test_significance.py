import random
import re
import sys

import pytest

from mtdist.metrics import significance
from mtdist.metrics.significance import compare_systems

WORDS = "the a dog cat sees likes runs small big house garden , .".split()


def make_text(seed, error_rate, lines=30):
    """Return the same sentences for every seed, with a share of their words replaced."""
    text, noise = random.Random(0), random.Random(seed)
    sentences = [text.choices(WORDS, k=text.randint(5, 12)) for _ in range(lines)]
    return [" ".join("x" if noise.random() < error_rate else w for w in s) for s in sentences]


def test_every_figure_equals_the_sacrebleu_commands(tmp_path, processes):
    texts = {"ref": make_text(0, 0), "a": make_text(1, 0.2), "b": make_text(2, 0.22)}
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    flags = "ref -i a b -m bleu chrf --chrf-word-order 2 --paired-bs -f text -w 4".split()
    table = processes.start(sys.executable, "-m", "sacrebleu", *flags).finish().stdout

    ours = compare_systems([("a", texts["a"]), ("b", texts["b"])], texts["ref"], "13a")
    metrics = [metric for system in ours for metric in (system.bleu, system.chrf)]
    figures = [x for m in metrics for x in (m.score, m.mean, m.ci)] + [
        m.p_value for m in metrics[2:]
    ]
    assert re.findall(r"\d+\.\d{4}", table) == [f"{figure:.4f}" for figure in figures]
    assert all(metric.signature in table for metric in metrics)
    assert 0.01 < ours[1].bleu.p_value < 1


def test_identical_systems_do_not_differ_and_a_large_set_gets_fewer_resamples(monkeypatch):
    monkeypatch.setattr(significance, "_MAX_RESAMPLED_LINES", 3000)
    systems = [("a", make_text(1, 0.1)), ("same", make_text(1, 0.1)), ("bad", make_text(2, 0.6))]
    scores = compare_systems(systems, make_text(0, 0), "13a")
    for metric in ([s.bleu for s in scores], [s.chrf for s in scores]):
        assert [m.p_value for m in metric] == [None, 1, pytest.approx(1 / 101)]
        assert "|bs:100|" in metric[0].signature
