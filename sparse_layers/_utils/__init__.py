"""Helpers that know nothing of sparsity."""
