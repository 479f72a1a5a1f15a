"""Patterns as plain values, for files."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from .base import Pattern
from .block import Block
from .dense import Dense
from .nm import NM
from .unstructured import TopK, Unstructured, parent_pattern

# These names, and those of the patterns' fields, are part of the packed file format.
_KINDS: dict[str, type[Any]] = {
    "nm": NM,
    "unstructured": Unstructured,
    "block": Block,
    "dense": Dense,
}


def to_record(pattern: Pattern) -> dict[str, Any]:
    whole: Any = parent_pattern(pattern)
    kind = next(name for name, cls in _KINDS.items() if isinstance(whole, cls))
    return {"kind": kind, **asdict(whole)}


def from_record(record: dict[str, Any], kept: int) -> Pattern:
    """The pattern of one weight, whose mask keeps so many values."""
    fields = dict(record)
    pattern = _KINDS[fields.pop("kind")](**fields)
    shared_out = isinstance(pattern, Unstructured) and pattern.allocation != "uniform"
    return TopK(kept, pattern) if shared_out else pattern
