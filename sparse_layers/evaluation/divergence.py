"""How far one model's outputs are from another's, as a loss that can be trained on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import paddle
from paddle import Tensor, nn

from .._utils.arrays import Array
from .._utils.tensors import FLOAT_DTYPES, to_array, widened
from ..data.batches import Batch
from ..data.padding import without_padding
from .metrics import RULED_OUT, counted
from .running import outputs_of

_TINY, _LIKELIEST = 1e-12, 5


class Divergence:
    """The loss between two models' outputs, averaged over the outputs.

    It is the mean squared error as a share of the variance. For probabilities, it is that of the
    logarithms of the likeliest few; a confident model's KL divergence comes from rare flips alone,
    and is too noisy. With no float output, it is the share of values that differ. An output whose
    shape has changed counts as 1.

    Args:
        examples: The dense model's outputs on some batches, which show each one's kind and scale.
    """

    def __init__(self, examples: Sequence[Sequence[Tensor]]) -> None:
        self._variances: dict[int, float] = {}
        self._probabilities, self._partly_counted = set[int](), set[int]()
        for index, tensors in enumerate(zip(*examples)):
            arrays = [to_array(t) for t in tensors if t.dtype in FLOAT_DTYPES and 0 not in t.shape]
            if not arrays:
                continue
            if any(np.isnan(array).any() for array in arrays):
                raise ValueError("the dense model gives NaN on the data")
            if all(map(_are_probabilities, arrays)):
                self._probabilities.add(index)
                arrays = [np.log(np.sort(a)[..., -_LIKELIEST:] + np.float32(_TINY)) for a in arrays]
            values = np.concatenate([a[counted(a)] for a in arrays])
            spread = values.var(dtype=np.float64) or np.square(values).mean() if len(values) else 0
            self._variances[index] = float(spread) or 1.0
            if len(values) < sum(array.size for array in arrays):
                self._partly_counted.add(index)

    def __call__(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
        terms = [
            self._term(index, new, old)
            for index, (new, old) in enumerate(zip(actual, expected))
            if index in self._variances or not self._variances
        ]
        return sum(terms[1:], terms[0]) / len(terms)

    def residuals(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> list[Tensor]:
        """Return a tensor for each float output, whose mean square is that output's loss."""
        pairs = {index: (actual[index], expected[index]) for index in self._variances}
        return [self._residual(index, *pair) for index, pair in pairs.items() if pair[1].size]

    def _term(self, index: int, new: Tensor, old: Tensor) -> Tensor:
        if new.shape != old.shape or 0 in old.shape:
            return paddle.full([], float(new.shape != old.shape), "float32")
        if index not in self._variances:
            return (new != old).astype("float32").mean()
        return self._residual(index, new, old).square().mean().astype("float32")

    def _residual(self, index: int, new: Tensor, old: Tensor) -> Tensor:
        new, old = widened(new), widened(old)
        if index in self._probabilities:
            old, classes = paddle.topk(old, min(_LIKELIEST, old.shape[-1]))
            new, old = (paddle.take_along_axis(new, classes, -1) + _TINY).log(), (old + _TINY).log()
        elif index in self._partly_counted:
            counts, zeros = old.isfinite() & (old > RULED_OUT), paddle.zeros_like(old)
            new, old = paddle.where(counts, new, zeros), paddle.where(counts, old, zeros)
        return (new - old) / self._variances[index] ** 0.5


def _are_probabilities(array: Array) -> bool:
    if not array.ndim or array.shape[-1] < 2 or array.min() < 0:
        return False
    return bool(np.allclose(array.sum(axis=-1, dtype=np.float64), 1, atol=1e-2))


def layer_error(new: Tensor, old: Tensor, axis: int, batch: Batch) -> Tensor:
    """Return a layer's squared error as a share of its outputs' variance within channels."""
    if axis == -1:
        new, old = without_padding(new, batch.real), without_padding(old, batch.real)
    new, old = widened(new), widened(old)
    others = [other for other in range(old.ndim) if other != axis % old.ndim]
    power = old.square().mean()
    variance = (power - old.mean(axis=others).square().mean()).maximum(0.01 * power)
    return ((new - old).square().mean() / variance.clip(min=1e-20)).astype("float32")


class Targets:
    """The dense model's outputs on a few batches, kept on its device to measure the loss on."""

    def __init__(self, dense: nn.Layer, batches: Iterable[Batch]) -> None:
        self._expected = [(batch, outputs_of(dense, batch)) for batch in batches]
        self.divergence = Divergence([outputs for _, outputs in self._expected])

    def distance_of(self, model: nn.Layer, power: float = 1) -> float:
        """Return the mean divergence of the model's outputs, with infinity in place of NaN.

        A `power` below 1 takes a power mean, in which an unusual batch counts for less.
        """
        pairs = self._expected
        losses = [float(self.divergence(outputs_of(model, batch), old)) for batch, old in pairs]
        sizes = [batch.samples for batch, _ in pairs]
        mean = np.average(np.power(losses, power), weights=sizes) ** (1 / power)
        return float(np.nan_to_num(mean, nan=np.inf, posinf=np.inf))
