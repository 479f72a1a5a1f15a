"""Saving, exporting and accelerating a model whose weights hold zeros, from any pruning method."""

from .checkpoints import load, save
from .exporting import export
from .kernels import accelerate, load_kernels

__all__ = ["accelerate", "export", "load", "load_kernels", "save"]
