"""This module makes tokenizers like those of models trained from text, and a search that copies."""

import random
from functools import cache

from mtdist.config.sections.tokenizer import SubwordConfig
from mtdist.data.prepared.vocabulary import build_tokenizer
from mtdist.decoding.beam_search import Hypothesis
from mtdist.text.raw.placeholders import PLACEHOLDERS
from mtdist.text.subwords.training import train_sentencepiece
from mtdist.text.tokenizer import LanguagePair

EN_DE, EN_FR = LanguagePair("en", "de"), LanguagePair("en", "fr")
WORDS = "the a dog cat man sees runs pays writes to and with in house street Berlin Straße".split()


@cache
def _train_subwords(is_from_text):
    generator = random.Random(0)
    lines = [" ".join(generator.choices(WORDS, k=6)) + generator.choice(".,!?") for _ in range(300)]
    lines[::9] = [f"The {line}" for line in lines[::9]]
    lines.append("ABCDEFGHIJKLMNOPQRSTUVWXYZ abcdefghijklmnopqrstuvwxyz 0123456789 '\":/@<>")
    config = SubwordConfig(spm_vocab_size=500 if is_from_text else 190, spm_model_type="bpe")
    symbols = PLACEHOLDERS if is_from_text else ()
    return train_sentencepiece(lines, config, spells_any_text=is_from_text, symbols=symbols)


def make_tokenizer(*pairs, is_from_text=True):
    """Return a tokenizer that has bytes and placeholders if it `is_from_text`."""
    return build_tokenizer(_train_subwords(is_from_text), pairs or [EN_DE])


def copy_sources(model, sources, config, **_):
    """Stand in for `beam_search`. Hypothesis i lacks the source's last i tokens, and scores -i."""
    found = []
    for *tokens, eos in (ids.tolist() for ids in sources):
        written = tokens * 2 if config.lenpen == 2 else tokens  # a language of many tokens
        is_cut, written = len(written) > config.max_len_b, written[: config.max_len_b]
        kept = (written[: len(written) - i] for i in range(config.beam))
        found.append([Hypothesis([*ids, eos], [], -i, is_cut) for i, ids in enumerate(kept)])
    return found
