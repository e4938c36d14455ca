"""This package handles text as people write it: paragraphs, capitals, URLs and emoji."""
