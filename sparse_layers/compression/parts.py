"""What `compress` did to each part of a model."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from paddle import nn

from .._utils.tables import with_prefix
from ..model.weights import Weight
from ..reporting import report

_MOST_ROWS = 12  # with more weights, those whose names differ only in an index share a row
_INDEX = re.compile(r"(?<![^._])\d+(?![^.])")


class Part(NamedTuple):
    """A layer, or the layers whose names fit a glob.

    Attributes:
        size: The number of its weights in the dense model.
        cut: The share of those that went with whole channels.
        zeros: The share of zeros in the rest.
        precisions: How many of its layers run in each precision.
    """

    name: str
    size: int
    cut: float
    zeros: float
    precisions: dict[str, int]


def parts_of(dense: nn.Layer, fast: nn.Layer) -> tuple[Part, ...]:
    after = {(entry.name, entry.weight): entry for entry in report(fast).layers}
    before, members = report(dense).layers, defaultdict(list)
    for old in before:
        name = _INDEX.sub("*", old.name) if len(before) > _MOST_ROWS else old.name
        members[name].append((old, after.get((old.name, old.weight), old)))
    parts = []
    for name, pairs in members.items():
        size, left = (sum(prod(entry.shape) for entry in side) or 1 for side in zip(*pairs))
        zeros = sum(prod(new.shape) * new.sparsity for _, new in pairs) / left
        precisions = dict(Counter(new.precision or "float32" for _, new in pairs))
        name = name if len(pairs) > 1 else pairs[0][0].name
        parts.append(Part(name, size, 1 - left / size, zeros, precisions))
    return tuple(parts)


def sparsity_of(model: nn.Layer, weights: Sequence[Weight]) -> float:
    """Return the share of these weights of the dense model that are zero or gone in a candidate."""
    entries = {(entry.name, entry.weight): entry for entry in report(model).layers}
    total = left = 0.0
    for weight in weights:
        entry = entries.get((weight.main_use.owner.name, weight.main_use.attribute))
        total += (size := prod(weight.tensor.shape))
        left += prod(entry.shape) * (1 - entry.sparsity) if entry else size
    return 1 - left / total


def rows_of(parts: Sequence[Part]) -> list[list[str]]:
    rows = [["part", "layers", "weights", "cut out", "zeros in the rest", "precision"]]
    for part in parts:
        counts = part.precisions
        kinds = [f"{counts[kind]} {kind}" for kind in counts] if len(counts) > 1 else counts
        sizes = str(sum(counts.values())), with_prefix(part.size)
        rows.append([part.name, *sizes, f"{part.cut:.0%}", f"{part.zeros:.0%}", ", ".join(kinds)])
    return rows
