"""Exact selection of the highest scores, with ties going to the first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import batch_size, batches, count, count_on_device
from .base import ScoreSource

# Up to this row length, comparing every pair is faster than a selection kernel.
PAIRWISE_LIMIT = 8
_DIGIT_BITS = 16
# On a CPU, `kthvalue` needs four times the memory of a row. Longer rows use the radix selection.
_LONGEST_COPIED_ROW = 2**22


def keep_highest(scores: Tensor, keep: int) -> Tensor:
    """Return a bool mask of exactly the `keep` highest scores along axis 1.

    Axis 1 must be the last axis, unless its length is at most `PAIRWISE_LIMIT`.
    """
    length = scores.shape[1]
    if keep in (0, length):
        return paddle.full(scores.shape, keep > 0, "bool")
    if length <= PAIRWISE_LIMIT:
        return paddle.concat([_keep_by_pairs(rows, keep) for rows in batches(scores)])
    threshold = _kth_highest(scores, keep)
    # Paddle's `==` calls floats equal that differ by less than 1e-8; its `>=` is exact.
    at_or_above = scores >= threshold
    # Ties are rare, but on an accelerator the test for them would cost a sync.
    if _paddle.takes_cpu_paths(scores) and count(at_or_above) == keep * scores.shape[0]:
        return at_or_above
    above = scores > threshold
    return above | _first_ties(at_or_above & ~above, above, keep)


def _kth_highest(scores: Tensor, keep: int) -> Tensor:
    """Return the `keep`th highest score of each row, as a column."""
    rows, length = scores.shape[:2]
    if rows == 1 and not _paddle.takes_cpu_paths(scores):
        # On a GPU, `kthvalue` would give the whole row to one block of threads.
        return paddle.sort(scores, axis=1)[:, length - keep : length - keep + 1].clone()
    if rows == 1 and length > _LONGEST_COPIED_ROW:
        return _radix_select([lambda: scores], keep)
    return paddle.kthvalue(scores, length - keep + 1, axis=1, keepdim=True)[0]


def _first_ties(tied: Tensor, above: Tensor, keep: int) -> Tensor:
    """Mark in each row as many of the first `tied` entries as bring `above` up to `keep`."""
    size = batch_size(tied)
    parts = [slice(start, start + size) for start in range(0, tied.shape[1], size)]
    room, kept = keep - sum(above[:, part].sum(axis=1, keepdim=True) for part in parts), []
    for part in parts:
        seen = tied[:, part].astype("int64").cumsum(axis=1)
        kept.append(tied[:, part] & (seen <= room))
        room = room - seen[:, -1:]
    return paddle.concat(kept, axis=1)


def _keep_by_pairs(scores: Tensor, keep: int) -> Tensor:
    """Return a mask of the `keep` highest scores along axis 1, by comparing all pairs."""
    # Not `unbind`, whose views would be copied again for each comparison.
    indices = (paddle.full([1], index, "int64") for index in range(scores.shape[1]))
    columns = [paddle.index_select(scores, index, axis=1) for index in indices]
    # Start as if earlier columns won every comparison, then correct for each that they lose.
    ranks = [paddle.full(column.shape, i, "int32") for i, column in enumerate(columns)]
    for first, second in combinations(range(len(columns)), 2):
        lost = (columns[first] < columns[second]).astype("int32")
        ranks[first].add_(lost)
        ranks[second].subtract_(lost)
    limit = paddle.full_like(ranks[0], keep)
    return paddle.stack([rank < limit for rank in ranks], axis=1).squeeze(2)


def split_highest(sources: Sequence[ScoreSource], keep: int) -> list[int]:
    """Count how many of the `keep` highest scores overall fall in each source.

    Ties at the threshold are shared in proportion.
    """
    if keep == 0:
        return [0] * len(sources)
    if _paddle.has_views():
        threshold = _radix_select(sources, keep)
    else:  # the radix selection reads the scores' bits through a view
        everything = [source().astype("float64").reshape([1, -1]) for source in sources]
        threshold = _kth_highest(paddle.concat(everything, axis=1), keep).flatten()
    counts = []
    for source in sources:
        scores = source().astype(threshold.dtype).flatten()
        counts += [count_on_device(scores > threshold), count_on_device(scores >= threshold)]
    on_host = paddle.stack(counts).tolist()
    above, tied = on_host[::2], [b - a for a, b in zip(on_host[::2], on_host[1::2])]
    if not 0 <= keep - sum(above) <= sum(tied):
        raise ValueError(
            'allocation="global" scores each weight several times, and the method gave different '
            "scores for the same weight; make it repeatable"
        )
    return [a + b for a, b in zip(above, apportion(keep - sum(above), tied))]


def _radix_select(sources: Sequence[ScoreSource], keep: int) -> Tensor:
    """Return the `keep`th highest score of all the sources, as a tensor of one element.

    The score is found 16 bits at a time from histograms, so only one source's scores are in memory
    at once, and they are not copied.
    """
    use_float64 = any(source().dtype == paddle.float64 for source in sources)
    threshold, remaining = 0, keep
    top_shift = (64 if use_float64 else 32) - _DIGIT_BITS
    for shift in range(top_shift, -1, -_DIGIT_BITS):
        # Keys are signed, so the first digit runs from -2**15 and the later ones from 0.
        lowest = -(2 ** (_DIGIT_BITS - 1)) << shift if shift == top_shift else threshold
        histogram: Tensor = sum(
            _digit_counts(keys, lowest, shift)
            for source in sources
            for keys in _sort_keys(source, use_float64)
        )
        from_top = paddle.flip(histogram, [0]).cumsum().numpy()
        higher_digits = int((from_top < remaining).sum())
        remaining -= int(from_top[higher_digits - 1]) if higher_digits else 0
        threshold = lowest + ((2**_DIGIT_BITS - 1 - higher_digits) << shift)
    size = 8 if use_float64 else 4
    magnitude = np.array([abs(threshold)], f"u{size}").view(f"f{size}")
    return _paddle.copy_beside(-magnitude if threshold < 0 else magnitude, histogram)


def _sort_keys(source: ScoreSource, use_float64: bool) -> Iterator[Tensor]:
    """Yield, in batches, integer keys that sort in the same order as the source's scores."""
    floats, integers = ("float64", "int64") if use_float64 else ("float32", "int32")
    for scores in batches(source().flatten()):
        bits = scores.astype(floats).abs().view(integers)
        yield paddle.where(scores < 0, _constant(0, bits) - bits, bits)


def _digit_counts(keys: Tensor, lowest: int, shift: int) -> Tensor:
    """Return a histogram of the keys, in 2**16 bins of width `2**shift` starting at `lowest`."""
    digits = (keys & _constant(-(1 << shift), keys)) // _constant(1 << shift, keys)
    first = lowest >> shift
    inside = (digits >= _constant(first, keys)) & (
        digits <= _constant(first + 2**_DIGIT_BITS - 1, keys)
    )
    # Keys outside the range go to one extra bin.
    bins = paddle.where(
        inside, digits - _constant(first, keys), paddle.full_like(keys, 2**_DIGIT_BITS)
    )
    if _paddle.takes_cpu_paths(bins):
        return paddle.bincount(bins, minlength=2**_DIGIT_BITS + 1)[:-1]
    # On a GPU, `bincount` would sync to read its largest input.
    empty = paddle.zeros([2**_DIGIT_BITS + 1], "int64")
    return paddle.scatter_nd_add(empty, bins.unsqueeze(1), paddle.ones_like(bins, "int64"))[:-1]


def _constant(value: int, like: Tensor) -> Tensor:
    """Return `value` as a one-element tensor with the dtype and device of `like`."""
    # As a plain operand, a large Python integer passes through a float and is rounded.
    return paddle.to_tensor([value], dtype="int64", place=like.place).astype(like.dtype)


def apportion(total: int, shares: Sequence[int]) -> list[int]:
    """Split `total` into whole numbers in proportion to `shares`, by largest remainder."""
    share_sum = sum(shares) or 1
    parts = [total * share // share_sum for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: -(total * shares[i] % share_sum))
    for index in by_remainder[: total - sum(parts)]:
        parts[index] += 1
    return parts
