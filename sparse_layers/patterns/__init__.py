"""Patterns turn scores into masks. They do not depend on layers."""

from __future__ import annotations

import re
from numbers import Real
from typing import Union

from .base import Pattern, ScoreSource
from .block import Block
from .nm import NM
from .unstructured import Unstructured

__all__ = ["NM", "Block", "Pattern", "PatternLike", "ScoreSource", "Unstructured", "as_pattern"]

PatternLike = Union[Pattern, str, float]


def as_pattern(value: object) -> Pattern:
    """Return `value` as a pattern: `"2:4"` is `NM(2, 4)` and `0.9` is `Unstructured(0.9)`."""
    if isinstance(value, Pattern):
        return value
    if isinstance(value, Real):
        return Unstructured(value)  # type: ignore[arg-type]
    advice = (
        'write N:M as "2:4", a sparsity as a number such as 0.9, or use NM, Unstructured, Block'
    )
    if not isinstance(value, str):
        raise TypeError(f"pattern={value!r} is not a pattern; {advice}")
    match = re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", value)
    if match is None:
        raise ValueError(f'pattern="{value}" is not a pattern; {advice}')
    return NM(int(match[1]), int(match[2]))
