"""The exported examples read raw text as mtdist does."""

import pytest
import sentencepiece
import torch

from mtdist.interop.loading import load_checkpoint
from mtdist.text.dictionary import UNK, Dictionary
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import TextPipeline
from tests.support.exports import random_checkpoint, run_export, run_python
from tests.support.subwords import WORDS, pipeline_of, plain_subwords, sentences_of

TEXT = ["Ba\u0308r cafe\u0301", "Haus\u00a0! Auto\u3000Buch", "Hund\tFisch"]
TAGGED = ["<2de> Haus <2de> Ba\u0308r"]


def stored_model(*tags):
    """It knows the no-break space, but no other odd space and no loose accent."""
    subwords = plain_subwords(sentences_of([*WORDS, "Haus\u00a0!"]))
    sides = (pipeline_of(subwords, *tags, language=language) for language in ("en", "de"))
    return random_checkpoint(tokenizer=NativeTokenizer(*sides), share_all_embeddings=True)


def our_ids(checkpoint, text):
    encoded = checkpoint.tokenizer.source.encode([line.replace("\t", " ") for line in text])
    assert not any(UNK in ids for ids in encoded)
    return encoded


def test_ctranslate2(tmp_path):
    checkpoint = stored_model("<2de>")
    script = run_python(run_export(checkpoint, "ctranslate2", tmp_path / "out"))
    encode = checkpoint.tokenizer.source.dictionary.encode
    assert [encode(script["split"](s)) for s in TEXT + TAGGED] == our_ids(checkpoint, TEXT + TAGGED)
    assert "device='cpu')" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize("tags", [(), ("<2de>",)], ids=["plain", "tagged"])
def test_transformers(tmp_path, tags):
    checkpoint, text = stored_model(*tags), TEXT + TAGGED * len(tags)
    script = run_python(run_export(checkpoint, "huggingface", tmp_path / "out"))
    read = []

    def generate(input_ids, attention_mask):
        read.extend(
            ids[mask == 1].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)
        )
        return input_ids

    script["model"].generate = generate
    assert script["translate"](text)[0] == "B\u00e4r caf\u00e9"
    assert read == our_ids(checkpoint, text)
    assert script["tokenizer"](text_target=TEXT).input_ids == our_ids(checkpoint, TEXT)


def test_fairseq_which_splits_at_every_kind_of_space(tmp_path):
    checkpoint, folder = stored_model(), tmp_path / "out"
    run_export(checkpoint, "fairseq", folder)
    split = sentencepiece.SentencePieceProcessor(str(folder / "spm.en.model")).encode_as_pieces
    encode = Dictionary.load(folder / "dict.en.txt").encode
    assert [encode(" ".join(split(s)).split()) for s in TEXT] == our_ids(checkpoint, TEXT)

    found = load_checkpoint(folder / "model.pt")
    assert found.tokenizer.target == checkpoint.tokenizer.target
    assert our_ids(found, TEXT) == our_ids(checkpoint, TEXT)
    shared = checkpoint.weights["encoder.embed_tokens.weight"]
    assert torch.equal(found.weights["decoder.embed_tokens.weight"], shared)


def test_a_model_of_words_gets_composed_accents(tmp_path):
    dictionary = Dictionary((word, 1) for word in WORDS)
    sides = NativeTokenizer(TextPipeline("en", dictionary), TextPipeline("de", dictionary))
    code = run_export(random_checkpoint(tokenizer=sides), "ctranslate2", tmp_path / "out")
    assert run_python(code)["split"](TEXT[0]) == ["B\u00e4r", "caf\u00e9"]


def test_the_model_beside_a_checkpoint_goes_along(tmp_path):
    tokenizer = stored_model().tokenizer
    (tmp_path / "spm.model").write_bytes(tokenizer.target.subwords.to_bytes())
    bare = NativeTokenizer(
        *(TextPipeline(side.language, side.dictionary) for side in tokenizer.sides)
    )
    run_export(random_checkpoint(tokenizer=bare), "fairseq", tmp_path / "out")
    assert (tmp_path / "out/spm.de.model").read_bytes() == (tmp_path / "spm.model").read_bytes()


def test_the_bpe_codes_beside_a_checkpoint_go_along(tmp_path):
    (tmp_path / "bpecodes").write_text("#version: 0.2\nl o\nlo w</w>\ne r</w>\n")
    dictionary = Dictionary((symbol, 1) for symbol in ["low", "lo@@", "w@@", "er"])
    sides = NativeTokenizer(TextPipeline("en", dictionary), TextPipeline("de", dictionary))
    code = run_export(random_checkpoint(tokenizer=sides), "ctranslate2", tmp_path / "out")
    assert run_python(code)["split"]("low lower") == ["low", "lo@@", "w@@", "er"]
