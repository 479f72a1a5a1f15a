"""Which axes of which tensors hold the same channels."""
