"""Pruning from a few batches of inputs, layer by layer in the order in which they run."""
