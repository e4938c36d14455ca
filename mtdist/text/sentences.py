"""This module splits lines of raw text into sentences."""

from collections.abc import Sequence

import sentencex


def consists_of_paragraphs(lines: Sequence[str], language: str) -> bool:
    """Return whether most of these lines hold several sentences."""
    sample = lines[:: max(1, len(lines) // 1000)]
    return sum(len(sentencex.segment(language, line)) > 1 for line in sample) > len(sample) / 2
