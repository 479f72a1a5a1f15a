"""Measuring a file's weights, and checking them against a pattern."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from ..._utils.arrays import Array
from ...model.selectors import covers, suggestion
from ...patterns import Pattern
from ...patterns.detection import description_of
from ...reporting import plots
from .stored import StoredWeight


@dataclass(frozen=True)
class Finding:
    """The measured sparsity and pattern of one stored weight, and whether the weight passes."""

    weight: StoredWeight
    sparsity: float
    pattern: str | None
    passes: bool | None  # None if the weight was not checked
    note: str | None  # why the weight was not checked, or another remark
    corner: Array | None  # the non-zero flags that the plot's close-up shows


def examine(
    weights: list[StoredWeight], required: Pattern | None, globs: Sequence[str]
) -> list[Finding]:
    """Measure each weight, and check it against `required` unless one of `globs` excludes it.

    Raises ValueError for a glob that matches no weight.
    """
    for glob in globs:
        if not any(_matches(glob, weight) for weight in weights):
            advice = suggestion(glob, [weight.names[0] for weight in weights], "inspect FILE")
            raise ValueError(f'--exclude "{glob}" matches no weight; {advice}')
    return [_examine_weight(w, required, any(_matches(glob, w) for glob in globs)) for w in weights]


def _matches(glob: str, weight: StoredWeight) -> bool:
    """Whether `glob` matches any name of the weight, or a layer that contains the weight."""
    return any(covers(glob, name) for name in weight.names)


def _examine_weight(weight: StoredWeight, required: Pattern | None, excluded: bool) -> Finding:
    """Measure one weight, and check it against `required` unless it is excluded or exempt."""
    if weight.is_unreadable:
        verdict, why = (
            (None, "excluded") if excluded else (False if required else None, weight.note)
        )
        return Finding(weight, 0.0, None, verdict, why, None)
    flags = weight.support()
    support = paddle.to_tensor(np.ascontiguousarray(flags), place=paddle.CPUPlace())
    sparsity = 1 - int(np.count_nonzero(flags)) / flags.size
    views = [layout.to_matrices(support) for layout in weight.layouts]
    pattern = description_of(views[0]) if views else None
    corner = plots.corner_of(views[0]) if views else None
    passes, note = None, weight.note or weight.spared
    if required:
        obstacles = (required.obstacle(layout) for layout in weight.layouts)
        exempt = "excluded" if excluded else weight.spared or next(filter(None, obstacles), None)
        if exempt:
            note = exempt
        else:
            passes = all(required.fits(view) for view in views)
            if not passes and required.follows_axes and _fits_transposed(required, views[0]):
                note = f"it is {required} along its outputs, not along its inputs"
    return Finding(weight, sparsity, pattern, passes, note, corner)


def _fits_transposed(pattern: Pattern, support: paddle.Tensor) -> bool:
    """Whether the non-zeros fit `pattern` along the output axis, instead of the input axis."""
    return support.shape[1] >= 4 and pattern.fits(support.transpose([0, 2, 1]))
