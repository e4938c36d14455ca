"""Checkpoints: the file format, and the folder that a run keeps them in."""
