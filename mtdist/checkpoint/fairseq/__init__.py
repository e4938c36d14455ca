"""Reading the `.pt` files that fairseq saves, with no fairseq installed."""
