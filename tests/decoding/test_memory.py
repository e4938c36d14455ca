import numpy as np
import pytest
import torch

from mtdist import ConfigError
from mtdist.decoding.ensemble import Ensemble
from tests.support.decoding import assert_same_output, column, golden_model, run


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def in_torch():
    torch.empty(2**60, dtype=torch.uint8)


def in_numpy():
    np.empty(2**60, np.uint8)


@pytest.fixture
def limit_memory(monkeypatch):
    """Make the encoder fail on more tokens than `most`. Returns the sizes that have failed."""

    def limit(most, fail=in_torch):
        start, failures = Ensemble.start, []

        def limited(ensemble, sources):
            if (tokens := len(sources) * max(map(len, sources))) > most:
                failures.append(tokens)
                fail()
            return start(ensemble, sources)

        monkeypatch.setattr(Ensemble, "start", limited)
        return failures

    return limit


@pytest.mark.parametrize("fail", [on_a_gpu, in_torch, in_numpy])
def test_smaller_batches_give_the_same_output(golden, limit_memory, caplog, fail):
    flags = "--beam 2 --max-len-a 0.4 --max-len-b 1 --batch-size 24"
    expected = run("generate", *golden_model(golden, "a"), flags)
    failures = limit_memory(300, fail)
    assert_same_output(run("generate", *golden_model(golden, "a"), flags), expected)
    assert len(failures) == 1, "the size that failed is remembered"
    assert "Out of memory with 24 sentences" in caplog.text


def test_slices_do_without_onednn(golden, limit_memory):
    def while_enabled():
        if torch.backends.mkldnn.enabled:
            raise RuntimeError("could not create a primitive")

    limit_memory(0, while_enabled)
    lines = run("generate", *golden_model(golden, "a"), "--beam 1 --max-len-b 3")
    assert len(column(lines, "H")) == 50
    assert torch.backends.mkldnn.enabled


def test_other_errors_are_not_taken_for_a_lack_of_memory(golden, limit_memory):
    failures = limit_memory(0, lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        run("generate", *golden_model(golden, "a"))
    assert len(failures) == 1


def test_generate_keeps_what_it_finished(golden, limit_memory, tmp_path):
    limit_memory(40)
    flags = ("--beam 1 --max-len-b 3 --batch-size 1 --results-path", tmp_path)
    with pytest.raises(ConfigError, match="Out of memory with a single sentence"):
        run("generate", *golden_model(golden, "a"), *flags)
    sources = (golden / "text" / "test.spm.en").read_text().splitlines()
    kept = column((tmp_path / "generate-test.txt").read_text().splitlines(), "P")
    assert list(kept) == [i for i, line in enumerate(sources) if len(line.split()) < 40]


def test_translate_keeps_the_lines_before_one_that_does_not_fit(unbroken, limit_memory, tmp_path):
    (tmp_path / "in").write_text("\n".join(["A dog.", "", "The dog.", "dog " * 99, "A dog."]))
    (tmp_path / "out").write_text("earlier\n")
    flags = "--no-sentence-split --max-len-b 5 -i"
    command = ("translate", unbroken / "checkpoint_last.pt", flags, tmp_path / "in")
    expected = run(*command)
    limit_memory(60)
    with pytest.raises(ConfigError, match=r"first 3 lines are in .*out\.unfinished"):
        run(*command, "-o", tmp_path / "out")
    assert (tmp_path / "out.unfinished").read_text().splitlines() == expected[:3]
    assert (tmp_path / "out").read_text() == "earlier\n"
