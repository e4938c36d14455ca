"""Text: reading lines, dictionaries, subwords."""
