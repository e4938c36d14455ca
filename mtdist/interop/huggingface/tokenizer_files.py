"""This module writes the tokenizer files that transformers' `AutoTokenizer` loads."""

import json
from pathlib import Path

from mtdist.config.options import Values
from mtdist.interop.export_job import ExportJob
from mtdist.interop.export_tokenizer import (
    embed_respellings,
    list_distinct_symbols,
    write_subword_files,
)
from mtdist.interop.huggingface.tokenizer_reader import DIRECTIONS_KEY
from mtdist.text.subwords.bpe import WORD_END, BpeCodes
from mtdist.text.subwords.marks import CONTINUATION
from mtdist.text.subwords.sentencepiece import SentencePieceModel

TARGET_FOLDER = "target_tokenizer"


def spell_language_tags(job: ExportJob) -> dict[str, str]:
    """Return the tag of each target language as OPUS-MT spells it, which MarianTokenizer knows."""
    return {language: f">>{language}<<" for language in job.language_tags}


def write_tokenizer(job: ExportJob) -> bool:
    """Write the files. Return whether that tokenizer reads raw text, and not only subwords."""
    source, target = (list_distinct_symbols(side.dictionary) for side in job.tokenizer.sides)
    for language, tag in spell_language_tags(job).items():
        source[source.index(job.language_tags[language])] = tag
    subwords, moses = job.tokenizer.source.subwords, job.tokenizer.source.moses
    if isinstance(subwords, SentencePieceModel) and not moses:
        (job.staging / "source.spm").write_bytes(subwords.to_bytes())
        # Unlike the other libraries' examples, this tokenizer also splits target text.
        (job.staging / "target.spm").write_bytes(embed_respellings(job.tokenizer.target).to_bytes())
        _write_marian(job, source, target)
        return True
    has_default_moses = moses and moses.splits_dashes and moses.escapes
    if isinstance(subwords, BpeCodes) and has_default_moses and not subwords.is_version_1:
        (job.staging / "merges.txt").write_bytes(subwords.to_bytes())
        _write_fsmt(job, source, target)
        return True
    write_subword_files(job.tokenizer, job.staging)
    (job.staging / TARGET_FOLDER).mkdir()
    _write_word_level(job, job.staging, source)
    _write_word_level(job, job.staging / TARGET_FOLDER, target)
    return False


def write_json(path: Path, values: Values) -> None:
    path.write_text(json.dumps(values, ensure_ascii=False, indent=2) + "\n", "utf-8")


def _write_marian(job: ExportJob, source: list[str], target: list[str]) -> None:
    write_json(job.staging / "vocab.json", _number_symbols(source))
    # Without a target vocabulary, MarianTokenizer would decode with the source's model.
    write_json(job.staging / "target_vocab.json", _number_symbols(target))
    source_lang, target_lang = (side.language for side in job.tokenizer.sides)
    options: Values = {
        "source_lang": source_lang,
        "target_lang": target_lang,
        "separate_vocabs": True,
    }
    options[DIRECTIONS_KEY] = job.tokenizer.language_pairs
    _write_config(job, job.staging, "MarianTokenizer", options)


def _write_fsmt(job: ExportJob, source: list[str], target: list[str]) -> None:
    special_ids = job.tokenizer.special_ids
    for name, symbols in (("vocab-src.json", source), ("vocab-tgt.json", target)):
        marked = [s if i in special_ids else _mark_word_end(s) for i, s in enumerate(symbols)]
        write_json(job.staging / name, _number_symbols(marked))
    options = {"langs": job.tokenizer.language_pairs[0], "sep_token": source[special_ids.eos]}
    _write_config(job, job.staging, "FSMTTokenizer", options)


def _mark_word_end(symbol: str) -> str:
    """Mark the last subword of a word, as FSMT does. A dictionary marks all the others."""
    return symbol.removesuffix(CONTINUATION) if symbol.endswith(CONTINUATION) else symbol + WORD_END


def _write_word_level(job: ExportJob, folder: Path, symbols: list[str]) -> None:
    special_ids = job.tokenizer.special_ids
    eos = symbols[special_ids.eos]
    sentence = [
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": eos, "type_id": 0}},
    ]
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": _number_symbols(symbols),
            "unk_token": symbols[special_ids.unk],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": sentence,
            "pair": [*sentence, {"Sequence": {"id": "B", "type_id": 0}}, sentence[-1]],
            "special_tokens": {eos: {"id": eos, "ids": [special_ids.eos], "tokens": [eos]}},
        },
    }
    write_json(folder / "tokenizer.json", description)
    _write_config(job, folder, "PreTrainedTokenizerFast", {})


def _write_config(job: ExportJob, folder: Path, tokenizer_class: str, options: Values) -> None:
    tokens, roles = job.tokenizer.list_tokens("source"), job.tokenizer.special_ids._asdict()
    config = {
        "tokenizer_class": tokenizer_class,
        "model_max_length": job.checkpoint.model_config.max_source_positions,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": True,  # "</s>" in a sentence is text
        **{f"{role}_token": tokens[index] for role, index in roles.items()},
    }
    write_json(folder / "tokenizer_config.json", config | options)


def _number_symbols(symbols: list[str]) -> dict[str, int]:
    return {symbol: index for index, symbol in enumerate(symbols)}
