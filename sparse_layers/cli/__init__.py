"""The `sparse-layers` command."""

from .inspect import main

__all__ = ["main"]
