"""This package tokenizes for pretrained models, from the files that transformers has saved.

It imports neither transformers nor torch, so the process that the user starts can prepare a corpus.
"""
