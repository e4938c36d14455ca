import pytest
from sacrebleu import corpus_chrf

from mtdist.decoding.scoring import (
    UNKNOWN_IN_REFERENCE,
    BleuScorer,
    ChrfScorer,
    why_not_comparable,
)
from mtdist.text.moses import MosesTokenizer


@pytest.mark.parametrize(
    ("language", "tokenized", "tokenizer"),
    [("de", False, "13a"), ("zh", False, "zh"), ("de", True, "none")],
)
def test_the_tokeniser_follows_the_target_language(language, tokenized, tokenizer):
    scorer = BleuScorer(language, tokenized=tokenized)
    assert scorer.score(["a b c d"], ["a b c d"]).score == pytest.approx(100)
    assert f"|tok:{tokenizer}|" in scorer.signature


def test_scores_that_cannot_be_compared_say_so():
    clean = ["Ein Hund."] * 200
    assert why_not_comparable([*clean, "a stray @@ mark"], "--flag") is None
    assert "Pass --flag" in why_not_comparable(["Ein Hu@@ nd ."], "--flag")
    assert "1 unknown" in why_not_comparable([*clean, UNKNOWN_IN_REFERENCE], "--flag")


def test_moses_detokenisation():
    assert MosesTokenizer("en").join("It &apos;s a dog , no ?") == "It's a dog, no?"


def test_chrf_is_sacrebleus():
    hypotheses, references = ["Ein Hund rennt.", "Katze"], ["Ein Hund läuft.", "Eine Katze"]
    found = ChrfScorer().score(hypotheses, references)
    assert 0 < found.score == corpus_chrf(hypotheses, [references]).score < 100
