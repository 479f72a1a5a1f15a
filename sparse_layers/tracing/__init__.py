"""Tracing a live model as it would be exported: to files, or to a graph that can run."""
