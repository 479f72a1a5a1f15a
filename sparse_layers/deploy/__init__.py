"""Shipping a model. Everything here starts from weights that hold zeros, however they got there."""

from .checkpoints import load, save
from .exporting import export
from .kernels import accelerate, load_kernels

__all__ = ["accelerate", "export", "load", "load_kernels", "save"]
