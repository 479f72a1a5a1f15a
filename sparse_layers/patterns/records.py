"""Converting patterns to and from dicts of plain values, for the packed file format."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from .._utils.arrays import Array
from .base import Pattern
from .block import Block
from .channels import Channels, KeptInputs
from .dense import Dense
from .layout import Layout
from .nm import NM
from .unstructured import TopK, Unstructured

# These names, and those of the patterns' fields, are part of the packed file format.
_KINDS: dict[str, type[Any]] = {
    "nm": NM,
    "unstructured": Unstructured,
    "block": Block,
    "channels": Channels,
    "dense": Dense,
}


def parent_pattern(pattern: Pattern) -> Pattern:
    """Return the pattern that one weight's share came from, or any other pattern unchanged."""
    return pattern.parent if isinstance(pattern, (TopK, KeptInputs)) else pattern


def to_record(pattern: Pattern) -> dict[str, Any]:
    """Return the pattern's kind and fields as a dict. A share is stored as its parent."""
    parent: Any = parent_pattern(pattern)
    kind = next(name for name, cls in _KINDS.items() if isinstance(parent, cls))
    return {"kind": kind, **asdict(parent)}


def from_record(record: dict[str, Any], mask: Array, layout: Layout) -> Pattern:
    """Rebuild one weight's pattern from a record and its mask."""
    fields = dict(record)
    pattern = _KINDS[fields.pop("kind")](**fields)
    if isinstance(pattern, Channels):
        by_input = mask.reshape(layout.split).transpose(layout.order).reshape(-1, layout.stack[2])
        return KeptInputs.of(by_input.max(axis=0), pattern)
    spans_layers = isinstance(pattern, Unstructured) and pattern.allocation != "uniform"
    return TopK(int(mask.sum()), pattern) if spans_layers else pattern
