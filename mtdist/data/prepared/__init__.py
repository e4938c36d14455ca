"""This package turns corpora of text into the data of a run, and keeps it in the cache."""
