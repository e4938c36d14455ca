"""This module chooses the options that must be known before the text is tokenized."""

import math

from mtdist.config.choices.facts import CorpusSize, drop_given
from mtdist.config.options import Values

_BYTE_PIECES = 256
_SAMPLE_CHARACTERS = 25_000_000  # this bounds the memory that sentencepiece takes
_NOISY_PAIRS_PER_EPOCH = 10_000  # learning to copy takes a number of examples, not a share


def choose_data_options(size: CorpusSize, given: Values) -> Values:
    """Choose the held-out pairs, the mixture and the vocabulary."""
    needs_held_out = not (given.get("valid_file") or given.get("disable_validation"))
    choices: Values = {
        "valid_size": count_held_out_pairs(size) if needs_held_out else 0,
        "noise_share": round(min(0.12, max(0.02, _NOISY_PAIRS_PER_EPOCH / size.pairs)), 2),
        "sampling_temperature": 1.5 if size.language_pairs > 1 else 1.0,  # as in fairseq
    }
    if "spm_model" not in given:
        choices |= _choose_subwords(size)
    return drop_given(choices, given)


def count_held_out_pairs(size: CorpusSize) -> int:
    """Return 5 to 10% of the pairs in one direction, and at most 1000."""
    pairs = size.pairs // size.language_pairs
    return min(1000, pairs // 10, max(200, pairs // 20))


def _choose_subwords(size: CorpusSize) -> Values:
    # A piece must occur often to be learned, so the vocabulary grows only with the corpus's root.
    pieces = min(32_000, 1.85 * math.sqrt(size.characters) + _BYTE_PIECES + size.alphabet)
    fewest_pieces = 2 * (_BYTE_PIECES + size.alphabet)
    line_length = size.characters / size.pairs / 2
    return {
        "spm_vocab_size": max(fewest_pieces, 500 * round(pieces / 500)),
        "spm_model_type": "bpe",
        "spm_character_coverage": 0.9999,
        "spm_sample_lines": max(1000, min(300_000, int(_SAMPLE_CHARACTERS / line_length))),
    }
