"""Converting patterns to and from dicts of plain values, for the packed file format."""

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
    """Return the pattern's kind and fields as a dict. A `TopK` is stored as its parent."""
    parent: Any = parent_pattern(pattern)
    kind = next(name for name, cls in _KINDS.items() if isinstance(parent, cls))
    return {"kind": kind, **asdict(parent)}


def from_record(record: dict[str, Any], kept: int) -> Pattern:
    """Rebuild one weight's pattern from a record. `kept` is how many values its mask keeps."""
    fields = dict(record)
    pattern = _KINDS[fields.pop("kind")](**fields)
    spans_layers = isinstance(pattern, Unstructured) and pattern.allocation != "uniform"
    return TopK(kept, pattern) if spans_layers else pattern
