"""Reading the weights of packed checkpoints."""

from __future__ import annotations

from pathlib import Path

from ..._utils.arrays import dtype_of, support_of
from .. import packed_format
from .programs import kernel_weight
from .stored import StoredWeight


def read_packed(path: Path) -> list[StoredWeight]:
    """Return the weights of a packed checkpoint from `save`."""
    checkpoint, found = packed_format.read(path), []
    for key, entry in checkpoint.entries.items():
        names = (key, *(alias for alias, main in checkpoint.aliases.items() if main == key))
        if entry.layout or entry.spared:
            dtype, size = dtype_of(entry.values), entry.stored_bytes()
            support = lambda entry=entry: support_of(entry.whole())  # noqa: E731
            layouts = (entry.layout,) if entry.layout else ()
            found.append(
                StoredWeight(names, entry.shape, dtype, size, support, layouts, entry.spared)
            )
        elif packed := kernel_weight(names, entry.values):
            found.append(packed)
    return found
