"""The `sparse-layers` command."""

from .commands import main

__all__ = ["main"]
