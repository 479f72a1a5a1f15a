"""Training a sparse model to give a dense one's outputs."""
