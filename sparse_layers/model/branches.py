"""Recognising blocks whose parallel branches an exporter merges into one weight."""

from __future__ import annotations

import inspect
from collections import Counter
from typing import Any

from paddle import nn

# What PaddleClas, PaddleDetection, PaddleOCR and their like call a block's merging method.
_MERGING_METHODS = (
    "rep",
    "re_parameterize",
    "reparameterize",
    "convert_to_deploy",
    "switch_to_deploy",
)
_MERGED_FLAGS = ("is_repped", "deploy", "is_deploy", "inference_mode")


def merging_method(layer: nn.Layer) -> str | None:
    """Return the name of the method with which a block merges its branches, if it has one."""
    methods = ((name, getattr(type(layer), name, None)) for name in _MERGING_METHODS)
    return next((name for name, method in methods if _needs_only_self(method)), None)


def _needs_only_self(method: Any) -> bool:
    """Whether `method` can be called without arguments, unlike a VAE's `reparameterize`."""
    try:
        inspect.signature(method).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def has_branches(layer: nn.Layer) -> bool:
    """Whether a block that can merge branches has not done so yet."""
    children = [name for name, _ in layer.named_children()]
    if any(vars(layer).get(flag) for flag in _MERGED_FLAGS) or any(
        "reparam" in n for n in children
    ):
        return False
    # Parallel weights have the same numbers of inputs and outputs.
    sides = Counter(tuple(p.shape[:2]) for p in layer.parameters() if len(p.shape) > 1)
    return max(sides.values(), default=0) > 1 or any("identity" in name for name in children)
