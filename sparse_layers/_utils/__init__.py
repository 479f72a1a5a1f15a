"""General helpers that are independent of sparsity."""
