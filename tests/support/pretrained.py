"""This module makes a tiny random model of each family, with that family's real tokenizer class."""

import io
import json
import warnings

import sentencepiece
import tokenizers
import torch
import transformers
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

from tests.support.decoder_only import KINDS, write_tiny_decoder
from tests.support.speech import write_tiny_whisper

FAMILIES = (
    "marian",
    "marian-multi",
    "nllb",
    "m2m100",
    "mbart",
    "bart",
    "t5",
    "flan",
    "mt5",
    "madlad",
)

_BART_SHAPE = {"d_model": 32, "max_position_embeddings": 64, "scale_embedding": True}
for _stack in ("encoder", "decoder"):
    _BART_SHAPE |= {f"{_stack}_layers": 2, f"{_stack}_ffn_dim": 32, f"{_stack}_attention_heads": 2}
_FAIRSEQ_IDS = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
_T5_SHAPE = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
_GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_PROMPT = "translate English to German: French"


def write_tiny_model(family, folder, text):
    """Write the model into `folder`. Its subwords are learned from the folder `text`."""
    if family in KINDS:
        return write_tiny_decoder(family, folder, text)
    if family == "whisper":
        return write_tiny_whisper(folder, text)
    folder.mkdir(parents=True)
    sides = [(text / f"train.{code}").read_text().splitlines() for code in ("en", "xx")]
    lines = [*sides[0], *sides[1], *[_PROMPT] * 5]
    with warnings.catch_warnings(action="ignore"):
        tokenizer, config = _BUILDERS[family](folder, lines, sides)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        if family in ("flan", "mt5", "madlad"):
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        for parameter in model.parameters():  # so that no bias is 0, and no norm is 1
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        model.lm_head.weight.normal_(std=0.25)  # which LoRA could not enlarge
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
        if family.startswith("marian"):
            model.model.shared.weight[-1] = 0
            model.generation_config.bad_words_ids = [[config.pad_token_id]]
    model.generation_config.num_beams = 2
    model.save_pretrained(folder)
    if family in ("flan", "madlad"):  # as the public files have it
        edit_json(folder / "config.json", scale_decoder_outputs=None, tie_word_embeddings=False)
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\nA tiny model.\n")
    return folder


def edit_json(path, **changes):
    """Change the keys of a JSON file. None removes a key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in values.items() if changes.get(k, 0) is not None}))


def encode_in_transformers(family, folder, sources, targets):
    """Return the inputs and labels for English to German, as each family's manual makes them."""
    codes = {"nllb": ("eng_Latn", "deu_Latn"), "m2m100": ("en", "de"), "mbart": ("en_XX", "de_DE")}
    languages = dict(zip(("src_lang", "tgt_lang"), codes.get(family, ()), strict=False))
    prompts = dict.fromkeys(("t5", "flan", "mt5"), "translate English to German: ")
    prompt = (prompts | {"marian-multi": ">>deu<< ", "madlad": "<2de> "}).get(family, "")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **languages)
    return tokenizer([prompt + source for source in sources], text_target=targets)


def _learn_pieces(path, lines, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=100,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(str(path))
    return [processor.id_to_piece(index) for index in range(3, len(processor))]


def _write_ids(folder, tokens):
    ids = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    (folder / "vocab.json").write_text(json.dumps(ids))
    return str(folder / "vocab.json")


def _build_marian(folder, lines, sides, tags=()):
    paths = folder / "source.spm", folder / "target.spm"
    pieces = [piece for each in zip(paths, sides, strict=True) for piece in _learn_pieces(*each)]
    ids = _write_ids(folder, ["</s>", "<unk>", *tags, *sorted(pieces), "<pad>"])
    languages = {"source_lang": "en", "target_lang": "gem" if tags else "de"}
    tokenizer = transformers.MarianTokenizer(*map(str, paths), ids, **languages)
    pad = len(tokenizer) - 1
    special = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0}
    return tokenizer, transformers.MarianConfig(
        vocab_size=pad + 1, activation_function="swish", **_BART_SHAPE, **special
    )


def _build_m2m100(folder, lines, sides):
    path = folder / "sentencepiece.bpe.model"
    pieces = _learn_pieces(path, lines, model_type="bpe")
    ids = _write_ids(folder, ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)])
    tokenizer = transformers.M2M100Tokenizer(ids, str(path))
    rows = 4 + len(pieces) + 100 + 8
    return tokenizer, transformers.M2M100Config(vocab_size=rows, **_BART_SHAPE, **_FAIRSEQ_IDS)


def _build_nllb(folder, lines, sides):
    _learn_pieces(folder / "sentencepiece.bpe.model", lines, model_type="bpe")
    tokenizer = transformers.NllbTokenizer.from_pretrained(folder, extra_special_tokens=NLLB_CODES)
    rows = len(tokenizer) + 2
    return tokenizer, transformers.M2M100Config(vocab_size=rows, **_BART_SHAPE, **_FAIRSEQ_IDS)


def _build_mbart(folder, lines, sides):
    _learn_pieces(folder / "sentencepiece.bpe.model", lines)
    tokenizer = transformers.MBart50Tokenizer.from_pretrained(folder)
    rows = len(tokenizer)
    return tokenizer, transformers.MBartConfig(vocab_size=rows, **_BART_SHAPE, **_FAIRSEQ_IDS)


def _build_bart(folder, lines, sides):
    learner = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    learner.train_from_iterator(lines, 400, special_tokens=special, show_progress=False)
    learner.save_model(str(folder))
    tokenizer = transformers.BartTokenizer.from_pretrained(folder)
    rows = len(tokenizer) - 1  # bart-large-cnn has no row for <mask> either
    shape = _BART_SHAPE | {"scale_embedding": False}
    return tokenizer, transformers.BartConfig(vocab_size=rows, **shape, **_FAIRSEQ_IDS)


def _build_t5(folder, lines, sides, config_type=transformers.T5Config, **options):
    _learn_pieces(folder / "spiece.model", lines, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder, extra_ids=3)
    tasks = {"translation_en_to_de": {}, "translation_en_to_fr": {}, "summarization": {}}
    options |= {"decoder_start_token_id": 0, "task_specific_params": tasks}
    return tokenizer, config_type(vocab_size=len(tokenizer) + 5, **_T5_SHAPE, **options)


def _build_madlad(folder, lines, sides):
    tags = ["<2de>", "<2fr>", "<2zh>", "<2zh_Hant>"]
    _learn_pieces(folder / "spiece.model", lines, user_defined_symbols=tags)
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder, extra_ids=0, pad_token="<s>")
    ids = {"decoder_start_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    return tokenizer, transformers.T5Config(vocab_size=len(tokenizer), **_T5_SHAPE, **_GATED, **ids)


_BUILDERS = {
    "marian": _build_marian,
    "marian-multi": lambda *given: _build_marian(*given, tags=[">>deu<<", ">>nld<<"]),
    "nllb": _build_nllb,
    "m2m100": _build_m2m100,
    "mbart": _build_mbart,
    "bart": _build_bart,
    "t5": _build_t5,
    "flan": lambda *given: _build_t5(*given, **_GATED),
    "mt5": lambda *given: _build_t5(*given, transformers.MT5Config, **_GATED),
    "madlad": _build_madlad,
}
