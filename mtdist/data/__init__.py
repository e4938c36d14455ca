"""Binarised corpora and the plan of batches. Knows no ranks."""
