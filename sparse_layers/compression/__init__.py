"""Keeping accuracy: measuring what layers cost, recovering it, and searching for a fast model."""
