"""This package scores a model during a run, and the best one when the run ends."""
