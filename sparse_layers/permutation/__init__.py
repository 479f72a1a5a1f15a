"""Reordering channels, so that N:M pruning keeps more of a weight's magnitude."""
