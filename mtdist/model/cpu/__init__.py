"""This package replaces the parts of torch that are slow or inexact on a CPU."""
