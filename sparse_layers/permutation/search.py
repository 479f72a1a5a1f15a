"""`find_permutation`: a tabu search over swaps of two columns."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from .._utils.arrays import Array
from .._utils.tensors import to_array
from ..patterns import NM, PatternLike, as_pattern
from ..patterns.base import checked_int

# A wide matrix is searched in stripes of so many columns, which are dealt anew for each pass.
_STRIPE, _PASSES = 128, 3
# The effort is counted in comparisons, not in seconds, so that the result is repeatable.
_COMPARISONS, _MOST_STEPS = 9 * 10**8, 13000
_TENURE = (2, 8)  # steps for which a column stays where it was moved
_CACHED = 2**17  # floats in a temporary


def find_permutation(matrix: Any, pattern: PatternLike = "2:4", *, seed: int = 0) -> Array:
    """Find an order of columns in which N:M pruning keeps more of the magnitude.

    Args:
        matrix: An `[outputs, inputs]` array or tensor. A Linear stores the transpose of that.
        pattern: `"n:m"` or an `NM` that is not transposable.
        seed: The same seed gives the same order.

    Returns:
        Column numbers. `matrix[:, order]` never keeps less than `matrix` does.

    Raises:
        ValueError: For another kind of pattern, or a matrix that is not 2-D and finite.

    Example:
        >>> order = find_permutation(layer.weight.numpy().T)
    """
    nm, random = plain_nm(as_pattern(pattern)), np.random.default_rng(checked_int(seed, "seed"))
    array = to_array(matrix) if isinstance(matrix, paddle.Tensor) else np.asarray(matrix)
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(
            "matrix must be an [outputs, inputs] array of finite numbers, got "
            f"{array.dtype}{list(array.shape)}"
            + " with NaN or infinity"
            * (array.dtype.kind == "f" and array.ndim == 2)
        )
    sizes, unchanged = np.abs(array.astype(np.float64)), np.arange(array.shape[1])
    if array.shape[1] <= nm.m or not sizes.any():
        return unchanged
    order = _searched(sizes / sizes.max(), nm, random)
    return order if kept_sum(sizes[:, order], nm) > kept_sum(sizes, nm) * (1 + 1e-12) else unchanged


def plain_nm(pattern: object) -> NM:
    if not isinstance(pattern, NM) or pattern.transposable:
        raise ValueError(f'permutation is for plain N:M patterns such as "2:4", got {pattern}')
    return pattern


def kept_sum(sizes: Array, nm: NM) -> float:
    groups = np.pad(sizes, ((0, 0), (0, -sizes.shape[1] % nm.m))).reshape(-1, nm.m)
    return float(np.sort(groups, axis=1)[:, -nm.n :].sum(dtype=np.float64))


def _searched(sizes: Array, nm: NM, random: np.random.Generator) -> Array:
    rows, count = sizes.shape
    # A short last group is filled with columns of zeros, which never move.
    columns = np.pad(sizes.T.astype(np.float32), ((0, -count % nm.m), (0, 0)))
    order = np.arange(len(columns))
    slots = order.reshape(-1, nm.m).copy()
    stripes = -(-len(slots) // max(4, _STRIPE // nm.m))
    passes = _PASSES if stripes > 1 else 1
    width = len(columns) // stripes
    affordable = _COMPARISONS // (2 * nm.m * len(columns) * rows * passes)
    most = min(_MOST_STEPS // (stripes * passes), 4 * width**2)
    steps = max(width // 2, min(affordable, most))
    for _ in range(passes):
        for part in np.array_split(random.permutation(len(slots)), stripes):
            own = slots[part].reshape(-1)
            stripe = _Stripe(columns[order[own]], own >= count, nm)
            order[own] = order[own][stripe.best_order(steps, random)]
    return order[:count]


class _Stripe:
    """Columns in slots, with `gains[slot, other]`: what the slot's group gains from that column.

    Without a slot's own column, a row of its group keeps its `n - 1` largest values and then the
    larger of its next one, the bar, and of whatever comes into the slot.
    """

    def __init__(self, columns: Array, fixed: Array, nm: NM) -> None:
        self.columns, self.nm = np.ascontiguousarray(columns), nm
        count, rows = columns.shape
        group = np.arange(count) // nm.m
        barred = (group[:, None] == group) | fixed[:, None] | fixed
        self._barred = np.where(barred, -np.inf, 0).astype(np.float32)
        self._ones = np.ones(rows, np.float32)
        self.gains = np.empty((count, count), np.float32)
        for first in range(0, count, nm.m):
            self._update(np.arange(first, first + nm.m))

    def best_order(self, steps: int, random: np.random.Generator) -> Array:
        count, m = len(self.columns), self.nm.m
        order, free_from = np.arange(count), np.zeros(count, int)
        best, total, record = order.copy(), 0.0, 0.0
        within = np.arange(m)
        for step, tenures in enumerate(random.integers(*_TENURE, (steps, 2))):
            swaps = self.gains + self.gains.T + self._barred
            choice = swaps.argmax()
            # A swap that sets a record is allowed even if it is tabu.
            if total + swaps.flat[choice] <= record + 1e-4:
                tabu = free_from > step
                swaps[tabu], swaps[:, tabu] = -np.inf, -np.inf
                choice = swaps.argmax()
            if swaps.flat[choice] == -np.inf:
                continue
            total += float(swaps.flat[choice])
            pair = np.array(divmod(choice, count))
            for table in (order, self.columns, self.gains.T):
                table[pair] = table[pair[::-1]]
            free_from[pair] = step + 1 + tenures
            self._update((pair[:, None] // m * m + within).reshape(-1))
            if total > record:
                best, record = order.copy(), total
        return best

    def _update(self, slots: Array) -> None:
        """Work out the gains of all the slots of some groups."""
        (count, rows), n, m = self.columns.shape, self.nm.n, self.nm.m
        own = self.columns[slots].reshape(-1, m, rows)
        last_kept, first_lost = _ranked(own, n)
        bars = np.where(own >= last_kept, first_lost, last_kept).reshape(-1, 1, rows)
        chunk = max(1, _CACHED // (count * rows))
        sums = np.concatenate(
            [
                np.maximum(bars[i : i + chunk], self.columns) @ self._ones
                for i in range(0, len(slots), chunk)
            ]
        )
        self.gains[slots] = sums - sums[np.arange(len(slots)), slots][:, None]


def _ranked(groups: Array, n: int) -> tuple[Array, Array]:
    """The `n`th and the next largest along axis 1. Sorting so many short runs takes far longer."""
    top: list[Array] = []
    for index in range(groups.shape[1]):
        value = groups[:, index : index + 1]
        for rank, held in enumerate(top):
            top[rank], value = np.maximum(held, value), np.minimum(held, value)
        if len(top) <= n:
            top.append(value)
    return top[n - 1], top[n]
