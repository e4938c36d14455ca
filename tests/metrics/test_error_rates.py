import pytest

from mtdist.metrics.error_rates import compute_error_rates


@pytest.mark.parametrize(
    ("hypotheses", "references", "wer", "cer"),
    [
        (["it\u2019s a Cat", "zwei"], ["It's a cat.", "drei, vier"], 40, 100 * 6 / 15),
        (["我 喜欢狗"], ["我喜欢猫。"], 200, 25),
        (["कि"], ["का"], 100, 50),  # a vowel sign is no punctuation
        (["", "a"], ["a b", "?"], 150, 150),
    ],
)
def test_errors_are_counted_over_the_corpus_without_case_or_punctuation(
    hypotheses, references, wer, cer
):
    assert compute_error_rates(hypotheses, references) == pytest.approx({"wer": wer, "cer": cer})
