"""Tokenizers that are given on the command line."""

from collections import Counter
from dataclasses import replace

import pytest
import sacremoses

from mtdist.config.sections.tokenizer import SubwordConfig
from mtdist.errors import DataError
from mtdist.interop.export_tokenizer import list_distinct_symbols
from mtdist.text.dictionary import Dictionary
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import TextPipeline
from mtdist.text.subwords.marks import remove_marks
from mtdist.text.subwords.training import train_sentencepiece
from tests.support.exports import our_best, random_checkpoint, run_export, run_python


def tokenizer_of(segmented):
    return NativeTokenizer(
        *(
            TextPipeline(language, Dictionary.from_counts(Counter(" ".join(lines).split())))
            for language, lines in segmented.items()
        )
    )


@pytest.fixture
def bpe_model(moses_and_bpe):
    segmented = {language: lines for language, (_, _, lines) in moses_and_bpe.items()}
    return random_checkpoint(tokenizer=tokenizer_of(segmented))


@pytest.fixture
def codes(moses_and_bpe, tmp_path):
    for language, (_, text, _) in moses_and_bpe.items():
        (tmp_path / f"codes.{language}").write_text(text, "utf-8")
    return [tmp_path / "codes.en", tmp_path / "codes.de"]


def as_fastbpes(path):
    _, *merges = path.read_text("utf-8").splitlines()
    path.write_bytes("".join(f"{merge} 7\r\n" for merge in merges).encode())


def flags_for(codes, *more):
    return ["--bpe-codes", ",".join(map(str, codes)), "--tokenizer", "moses", *more]


@pytest.mark.parametrize("tool", ["subword_nmt", "fastbpe"])
def test_ctranslate2_gets_moses_and_bpe(tool, bpe_model, codes, moses_and_bpe, tmp_path):
    if tool == "fastbpe":
        for path in codes:
            as_fastbpes(path)
    flags = flags_for(codes, "--bpe", tool)
    script = run_python(run_export(bpe_model, "ctranslate2", tmp_path / "out", *flags))
    raw, _, segmented = moses_and_bpe["en"]
    assert [" ".join(script["split"](line)) for line in raw] == segmented
    raw, _, segmented = moses_and_bpe["de"]
    assert [script["join"](line.split()) for line in segmented[:10]] == raw[:10]


def test_transformers_has_a_tokenizer_for_moses_and_bpe(bpe_model, codes, moses_and_bpe, tmp_path):
    script = run_python(run_export(bpe_model, "huggingface", tmp_path / "out", *flags_for(codes)))
    tokenizer, (source, target) = script["tokenizer"], bpe_model.tokenizer.sides
    raw, _, segmented = moses_and_bpe["en"]
    assert tokenizer(raw).input_ids == source.encode(segmented)
    raw, _, segmented = moses_and_bpe["de"]
    assert (
        tokenizer.batch_decode(target.encode(segmented[:10]), skip_special_tokens=True) == raw[:10]
    )


def test_any_other_segmentation_is_done_by_the_printed_lines(
    bpe_model, codes, moses_and_bpe, tmp_path
):
    flags = flags_for(codes, "--moses-no-escape")
    script = run_python(run_export(bpe_model, "huggingface", tmp_path / "out", *flags))
    assert "&amp;" not in "".join(script["split"]("Tom & Jerry"))
    script["model"].generation_config.update(num_beams=1, early_stopping=False, max_length=8)
    (raw, _, segmented), (source, target) = moses_and_bpe["en"], bpe_model.tokenizer.sides
    assert "&" not in "".join(segmented[:2])  # so escaping makes no difference to these
    best = our_best(bpe_model, source.encode(segmented[:2]), beam=1, max_len_b=6)
    words = [remove_marks(target.format_tokens(h.tokens), "@@ ").split() for h in best]
    assert script["translate"](raw[:2]) == [
        *map(sacremoses.MosesDetokenizer("de").detokenize, words)
    ]


@pytest.fixture(scope="module")
def own_subwords(moses_and_bpe):
    """Vocabularies with a sentencepiece model each."""
    config = SubwordConfig(spm_vocab_size=200, spm_model_type="bpe")
    raw = {language: lines for language, (lines, _, _) in moses_and_bpe.items()}
    models = {language: train_sentencepiece(lines, config) for language, lines in raw.items()}
    pieces = {language: map(" ".join, models[language].split(raw[language])) for language in raw}
    sides = (replace(side, subwords=models[side.language]) for side in tokenizer_of(pieces).sides)
    return NativeTokenizer(*sides)


def test_a_checkpoints_own_sentencepiece_models_go_along(own_subwords, moses_and_bpe, tmp_path):
    checkpoint = random_checkpoint(tokenizer=own_subwords)
    tokenizer = run_python(run_export(checkpoint, "huggingface", tmp_path / "out"))["tokenizer"]
    english, german = (moses_and_bpe[language][0][:10] for language in ("en", "de"))
    assert tokenizer(english).input_ids == own_subwords.source.encode(english)
    ids = own_subwords.target.encode(german)
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == german


def test_sentencepiece_models_are_given_one_a_side(own_subwords, tmp_path):
    for side in own_subwords.sides:
        (tmp_path / side.language).write_bytes(side.subwords.to_bytes())
    bare = NativeTokenizer(*(replace(side, subwords=None) for side in own_subwords.sides))
    checkpoint, english, german = (
        random_checkpoint(tokenizer=bare),
        tmp_path / "en",
        tmp_path / "de",
    )
    for wrong, language in ((f"{german},{english}", "en"), (english, "de")):
        with pytest.raises(DataError, match=rf"did not segment this model's \[{language}\] text"):
            run_export(checkpoint, "fairseq", tmp_path / "out", "--spm-model", wrong)
    run_export(checkpoint, "fairseq", tmp_path / "out", "--spm-model", f"{english},{german}")
    assert (tmp_path / "out" / "spm.de.model").read_bytes() == german.read_bytes()


def test_the_wrong_codes_are_refused(bpe_model, codes, tmp_path):
    with pytest.raises(DataError, match=r"--bpe-codes did not segment this model's \[en\] text"):
        run_export(bpe_model, "fairseq", tmp_path / "out", *flags_for(codes[::-1]))
    codes[0].write_text("one two three four\n")
    with pytest.raises(DataError, match="line 1: expected two subwords"):
        run_export(bpe_model, "fairseq", tmp_path / "out", *flags_for(codes))


def test_a_forgotten_tokenizer_gets_a_warning(bpe_model, tmp_path, caplog):
    run_export(bpe_model, "fairseq", tmp_path / "out")
    assert "Give --bpe-codes to make it take raw text" in caplog.text


def test_a_symbol_that_is_listed_twice_keeps_the_id_that_text_gets():
    lines = ["</s> 0 #fairseq:overwrite", "a 2", "b 2", "a 1 #fairseq:overwrite"]
    symbols = list_distinct_symbols(Dictionary.parse(lines, "dict"))
    assert symbols == ["<s>", "<pad>", "</s>", "<unk>", "</s>#4", "a#5", "b", "a"]
