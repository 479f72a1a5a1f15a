"""Sparse CPU kernels for inference. Their C++ is in `csrc`."""
