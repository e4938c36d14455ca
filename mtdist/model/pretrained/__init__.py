"""This package runs transformers' own networks under mtdist's engine."""
