"""This package reads speech as a model hears it: in mono, at 16 kHz, and 30 seconds at a time."""
