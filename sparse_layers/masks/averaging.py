"""Noticing an exponential moving average (EMA) that has spoilt a mask."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.tensors import exceeds, magnitude, nonzero, widened
from .update import MaskOrigin

REMEDY = (
    "Average with sparse_layers.integrations.ModelEMA, which leaves the masks out; or call "
    "sparsify on the averaged model with the target pattern and no schedule"
)
_CHECKS = 3  # each costs a device sync, and an average changes at almost every step


def has_fractions(mask: Tensor) -> bool:
    """Whether a mask holds several different non-zero values, as an average of masks does."""
    if mask.dtype == paddle.bool:
        return False
    values = widened(mask)
    return bool(((values > 0) & (values < 0.99 * values.max())).any())


class _Masked(Protocol):
    """The attributes of a `Binding` that `CopyWatch` uses."""

    mask: Tensor
    origin: MaskOrigin
    schedule_entry: Any

    @property
    def weight(self) -> Tensor: ...


class CopyWatch:
    """Links a copied weight to its original, whose schedule may change its mask later.

    The copy keeps the mask that it was made with. That is right for a snapshot, and wrong for a
    copy that follows the original's values.
    """

    def __init__(self, original: _Masked) -> None:
        self._original, self._origin = weakref.ref(original), original.origin
        self._checksum, self._checks_left = _checksum(original.weight), _CHECKS
        self._mask = _fingerprint(original.mask)

    def __deepcopy__(self, memo: object) -> CopyWatch:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickle cannot refer to the original

    def finds_stale_mask(self, copy: _Masked, mask_may_follow: bool) -> bool:
        """Whether the copy's values have moved, while its mask did not follow the original's.

        With `mask_may_follow`, the copy may be about to get the original's latest mask.
        """
        original = self._original()
        if original is None or original.origin is self._origin or not self._checks_left:
            return False
        if mask_may_follow and (entry := original.schedule_entry) and entry.runner.is_running:
            return False
        self._origin = original.origin
        if _checksum(copy.weight) == self._checksum:
            self._checks_left -= 1
            return False
        fingerprint = _fingerprint(copy.mask)
        if fingerprint != self._mask and fingerprint[0] <= self._mask[0]:
            self._checks_left = 0  # the user copies the masks, since an average would not thin them
            return False
        with _paddle.computing_on(copy.mask):
            expected = _paddle.copy_beside(nonzero(original.mask), copy.mask)
            return exceeds(nonzero(copy.mask), expected)


def _fingerprint(mask: Tensor) -> tuple[int, int]:
    """Return the number of kept positions in a mask, and the sum of their indices."""
    with _paddle.computing_on(mask):
        kept = nonzero(mask).flatten().astype("int64")
        return int(kept.sum()), int((kept * paddle.arange(kept.shape[0])).sum())


def _checksum(weight: Tensor) -> float:
    with _paddle.computing_on(weight):
        return float(magnitude(weight).sum())
