"""This package runs transformers' own encoder-decoders under mtdist's engine."""
