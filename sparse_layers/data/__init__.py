"""A model's inputs: one example, batches of them with their padding, and files."""
