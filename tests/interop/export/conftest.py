import io
from dataclasses import replace

import pytest
import sacremoses
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.subwords.sentencepiece import SentencePieceModel
from tests.support.golden import load_golden


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """CTranslate2 would start several, which crawl on a busy machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def raw_text(golden):
    return (golden / "text" / "test.en").read_text("utf-8").splitlines()


@pytest.fixture(scope="session", params=["a", "b"], ids=["post-norm", "pre-norm"])
def trained(request, golden):
    """A model that fairseq trained: its file, the flags that export it, and its checkpoint."""
    folder, subwords = golden / request.param, SentencePieceModel.load(golden / "spm.model")
    checkpoint = load_golden(folder)
    sides = (replace(side, subwords=subwords) for side in checkpoint.tokenizer.sides)
    flags = ["--data", folder / "data-bin", "--spm-model", golden / "spm.model"]
    return (
        folder / "checkpoint_last.pt",
        flags,
        replace(checkpoint, tokenizer=NativeTokenizer(*sides)),
    )


@pytest.fixture(scope="session")
def moses_and_bpe(golden):
    """For each language: raw sentences, the codes learned from them, and their segmentation."""
    sides = {}
    for language in ("en", "de"):
        raw = (golden / "text" / f"valid.{language}").read_text("utf-8").splitlines()
        moses = sacremoses.MosesTokenizer(language)
        words = [moses.tokenize(line, aggressive_dash_splits=True, return_str=True) for line in raw]
        codes = io.StringIO()
        learn_bpe(words, codes, 150)
        sides[language] = raw, codes.getvalue(), [*map(BPE(codes).segment, words)]
    return sides
