"""The library's warning category, and the function that issues all of its warnings."""

from __future__ import annotations

import inspect
import warnings

# A warning points at the first frame outside these packages, which is the user's own call.
_SKIPPED_PACKAGES = ("sparse_layers", "paddle", "contextlib", "decorator")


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
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        # `to_static` runs a rewritten copy of the user's forward from a temporary file.
        if package not in _SKIPPED_PACKAGES and "to_static_tmp" not in frame.f_code.co_filename:
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SparsityWarning, stacklevel=level)
