"""Looking at a machine and its links before a run depends on them: bench and doctor."""
