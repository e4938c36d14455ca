"""A model and a tokenizer for transformers, written without importing it."""
