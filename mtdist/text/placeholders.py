"""This module names the symbols that stand in for spans which a translation must keep as they are.

A small model garbles a URL that it copies piece by piece, but it reliably copies one symbol.
"""

from mtdist.text.tokenizer import Tokenizer

PLACEHOLDERS = tuple(f"<span{number}>" for number in range(1, 7))


def has_placeholders(tokenizer: Tokenizer) -> bool:
    """Return whether the model has the placeholders, and so was trained to copy them."""
    return set(PLACEHOLDERS).issubset(tokenizer.list_tokens("source"))
