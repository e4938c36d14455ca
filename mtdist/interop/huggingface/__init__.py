"""This package reads pretrained models through transformers, and writes models for it."""
