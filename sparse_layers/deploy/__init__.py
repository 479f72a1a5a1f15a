"""Saving, exporting and accelerating a model whose weights hold zeros, from any pruning method."""
