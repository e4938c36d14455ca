"""This package reads sentence pairs from the files that people have."""
