"""This package prepares a run from text: its data, its tokenizer and its options."""
