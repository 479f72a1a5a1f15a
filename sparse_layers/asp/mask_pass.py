"""`new_pass("sparse_masks")`, which keeps a training program's pruned weights at zero."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from .._paddle import programs
from .parameters import excluded_in, has_updates, static_parameters
from .registry import excluded_names, is_mask_key, mask_key

NAME = "sparse_masks"


def _add_masks(main: Any, startup: Any) -> None:
    """Give each prunable weight a mask of ones, which `prune_model` fills in later.

    The weight and its master copies are multiplied by the mask at the end of the program. That is
    correct wherever earlier or later passes put the update. Applying the pass twice is safe.
    """
    if not has_updates(main):
        raise ValueError(
            f'the pass "{NAME}" masks weights after their update, and this program has none yet; '
            "apply it after optimizer.minimize"
        )
    excluded = set().union(*excluded_in(main, {}, excluded_names(main)).values())
    for name, weight in static_parameters(main).items():
        if weight.layout and weight.escapes and name not in excluded:
            programs.add_mask(main, startup, weight.variable, mask_key(name), weight.masters)
    programs.keep_masks_with_updates(main, is_mask_key)


@functools.cache
def _register() -> None:
    """Register the pass with Paddle's `new_pass`. Calling it again has no effect."""
    programs.register_pass(NAME, _add_masks)


def apply(main: Any, startup: Any) -> None:
    """Apply the masking pass to a training program and its startup program."""
    _register()
    programs.apply_pass(NAME, main, startup)


# Users may call `new_pass` themselves. If Paddle has moved its passes, `apply` raises the error.
with contextlib.suppress(ImportError):
    _register()
