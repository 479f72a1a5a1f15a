"""One graph of operators, from a live model or a file in either IR, and `load_program`."""
