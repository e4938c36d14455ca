"""The transformer and its loss. Knows no ranks."""
