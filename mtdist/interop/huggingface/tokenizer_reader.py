"""This module turns a tokenizer that transformers has loaded into one of mtdist's."""

import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from mtdist.config.options import Values
from mtdist.errors import DataError
from mtdist.text.pretrained.families.family import Family
from mtdist.text.pretrained.json_vocabulary import TOKENIZER_FILE
from mtdist.text.pretrained.prompt import CHAT_INSTRUCTION, PLAIN_INSTRUCTION, Prompt
from mtdist.text.pretrained.tokenizer import Description, PretrainedTokenizer, open_vocabulary
from mtdist.text.tokenizer import LanguagePair

DIRECTIONS_KEY, PROMPT_KEY, SPOKEN_LANG_KEY = "language_pairs", "translation_prompt", "spoken_lang"
"""Exports keep what only mtdist reads under these keys of `tokenizer_config.json`."""

_REQUEST, _ANSWER = "MtdistRequest", "MtdistAnswer"


def convert_tokenizer(
    loaded: Any, family: type[Family], rows: tuple[int, int], config: Values, path: Path
) -> PretrainedTokenizer:
    """Return the tokenizer of a model with these `rows` of source and target embeddings."""
    settings, files = dict(loaded.init_kwargs), _save_files(loaded, family, path)
    ids = loaded.get_vocab() | getattr(loaded, "lang_token_to_id", {})  # M2M100 omits its tags
    added = {token.content: token.special for token in loaded.added_tokens_decoder.values()}
    special = {*loaded.all_special_tokens, *family.find_tags(ids).values()}
    special |= {*filter(added.get, added), *family.find_special(added)}
    if TOKENIZER_FILE not in files and (words := added.keys() - special):
        raise DataError(f"{path} has added words, such as {min(words)}, which mtdist cannot read.")
    highest = max((index for token, index in ids.items() if token not in special), default=0)
    # Without its files, transformers makes a tokenizer that holds only the special tokens.
    if highest >= rows[0] or len(ids) - len(special) < 2:
        raise DataError(f"{path} lacks its tokenizer's files, or has those of another model.")

    prompt, eos, markup = None, loaded.eos_token, ""
    if family.architecture == "decoder-only":
        prompt, eos = _read_prompt(loaded, added, path)
        markup = prompt.before + prompt.after + eos
        special |= {token for token in added if token.strip() and token in markup}
        prompt = Prompt(**settings[PROMPT_KEY]) if PROMPT_KEY in settings else prompt
    ordered = tuple(sorted(special, key=ids.__getitem__))
    # A search never writes padding, so neither it nor "unknown" may be a token that has a use.
    unused = [t for t in ordered[::-1] if t != eos and t not in markup and ids[t] < rows[1]]
    if not unused:
        raise DataError(f"{path} has too few special tokens: mtdist needs one for padding.")
    pad, unknown = (t if t in unused else unused[0] for t in (loaded.pad_token, loaded.unk_token))
    stated = family.read_directions(config, settings, ids)
    description = Description(
        family.name, rows, (loaded.bos_token or eos, pad, eos, unknown), ordered, tuple(stated)
    )
    description = replace(description, prompt=prompt, spoken_lang=settings.get(SPOKEN_LANG_KEY))
    listed = [LanguagePair(*pair) for pair in settings.get(DIRECTIONS_KEY, ())]
    pairs = tuple(listed or filter(all, stated))
    return PretrainedTokenizer(description, open_vocabulary(files, ordered), pairs)


def _save_files(loaded: Any, family: type[Family], path: Path) -> dict[str, bytes]:
    """Return the tokenizer's files, and for speech those that an export needs to read audio."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        loaded.save_pretrained(folder)
        if family.architecture == "speech":
            transformers.WhisperFeatureExtractor.from_pretrained(str(path)).save_pretrained(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def _read_prompt(loaded: Any, added: Collection[str], path: Path) -> tuple[Prompt, str]:
    """Return a decoder-only model's default prompt, and the token that ends an answer.

    The chat template runs only here, so a template that holds the date keeps this one.
    """
    if not loaded.chat_template:
        first = loaded.convert_ids_to_tokens(loaded(_REQUEST).input_ids[0])
        return Prompt(PLAIN_INSTRUCTION, first if first in added else ""), loaded.eos_token
    chat = [{"role": "user", "content": _REQUEST}, {"role": "assistant", "content": _ANSWER}]
    asked, answered = (
        loaded.apply_chat_template(
            chat[:turns], add_generation_prompt=turns == 1, tokenize=False, enable_thinking=False
        )
        for turns in (1, 2)
    )
    if (asked.count(_REQUEST), answered.count(_ANSWER)) != (1, 1):
        raise DataError(f"The chat template of {path} does not pass on a request and its answer.")
    start, ending = answered.split(_ANSWER)
    # Some templates write the space before an answer only when they are given the answer.
    before, after = (start if start.rstrip() == asked.rstrip() else asked).split(_REQUEST)
    endings = [token for token in added if token.strip() and ending.lstrip().startswith(token)]
    return Prompt(CHAT_INSTRUCTION, before, after), max(endings, key=len, default=loaded.eos_token)
