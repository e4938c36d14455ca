"""This package measures the pairs of a corpus, and finds those that are unfit for training."""
