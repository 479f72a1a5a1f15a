"""The one way in which the library warns."""

from __future__ import annotations

import inspect
import warnings

# A warning points at the first frame outside these packages, which is the user's own call.
_SKIPPED = ("sparse_layers", "paddle", "contextlib", "decorator")


class SparsityWarning(UserWarning):
    """The category of every warning from `sparse_layers`.

    Example:
        >>> warnings.simplefilter("error", SparsityWarning)
    """

    __module__ = "sparse_layers"


def warn(message: str) -> None:
    """Issue a `SparsityWarning` that points at the line of the user's code that led to it."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _SKIPPED:
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SparsityWarning, stacklevel=level)
