"""The variables that distillation trains: changes to weights, in units that suit each channel.

One step size cannot suit raw weights. Channels differ a hundredfold in scale once norms are folded
in, and where inputs have large means, a small step in every weight adds up to a large offset.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod, sqrt

import paddle
from paddle import Tensor, nn

from ... import _paddle
from ..._utils.tensors import overwrite, widened
from ...calibration.inputs import InputMoments
from ...calibration.samples import groups_of
from ...model.layer_types import CONVOLUTIONS, TRANSPOSED
from ...model.weights import Weight


class Adjustment:
    """A trainable change to one parameter, which is `unit * variable`."""

    def __init__(self, tensor: Tensor, unit: Tensor) -> None:
        self.tensor, self.unit = tensor, unit
        zeros, dtype = nn.initializer.Constant(0), widened(tensor).dtype
        self.variable = paddle.create_parameter(tensor.shape, dtype, default_initializer=zeros)
        self.change = self.variable

    def adjusted(self) -> Tensor:
        """Return the parameter with its change, as a function of the variable."""
        self.change = self._new_change()
        total = widened(self.tensor.detach()) + self.change
        return total if total.dtype == self.tensor.dtype else total.astype(self.tensor.dtype)

    def _new_change(self) -> Tensor:
        return self.variable * self.unit


class _BiasAdjustment(Adjustment):
    """The change to a bias, which also cancels its weight's change on the mean input."""

    def __init__(
        self, bias: Tensor, unit: Tensor, weight: Adjustment, means: Tensor, view: _View
    ) -> None:
        super().__init__(bias, unit.reshape(bias.shape))
        self._weight, self._means, self._view = weight, means, view

    def _new_change(self) -> Tensor:
        offset = self._view.row_sums(self._weight.change.reshape(self._view.shape) * self._means)
        return self.variable * self.unit - offset.reshape(self.tensor.shape)


class _View:
    """A weight with four axes, in stored order: its groups first, and its inputs on one of them."""

    def __init__(self, weight: Weight) -> None:
        layer, layout = weight.main_use.owner.layer, weight.main_use.layout
        assert layout is not None
        self.shape, self._inputs = list(layout.split), layout.order[3]
        self._summed = [self._inputs, *[3] * isinstance(layer, CONVOLUTIONS + TRANSPOSED)]
        self.columns = prod(self.shape[axis] for axis in self._summed)
        self.channels = groups_of(layer) * layout.stack[2]

    def by_input(self, values: object, dtype: object) -> Tensor:
        shape = [size if axis in (0, self._inputs) else 1 for axis, size in enumerate(self.shape)]
        return paddle.to_tensor(values).astype(dtype).reshape(shape)

    def row_sums(self, tensor: Tensor) -> Tensor:
        return tensor.sum(axis=self._summed, keepdim=True)


def for_weight(
    weight: Weight, mask: Tensor, bias: Tensor | None, moments: InputMoments
) -> list[Adjustment]:
    """Return the adjustments of a masked weight and its bias. A unit moves each output alike."""
    view, values = _View(weight), widened(weight.tensor.detach())
    found, spread = moments.mean_and_variance(), paddle.ones([1], values.dtype)
    if is_known := found is not None and found.shape[1] == view.channels:
        assert found is not None
        means, variances = (view.by_input(row, values.dtype) for row in found)
        spread = (variances if bias is not None else variances + means.square()).sqrt()
    outputs = view.row_sums((values.reshape(view.shape) * spread).square()).sqrt()
    kept = mask.astype(values.dtype).reshape(view.shape)
    # Steps in the weights of a row add up, so wider rows take smaller ones.
    unit = outputs / view.row_sums(kept).clip(min=1) / spread * kept
    own = Adjustment(weight.tensor, unit.reshape(values.shape))
    if bias is None or not is_known:
        return [own]
    return [own, _BiasAdjustment(bias, outputs / sqrt(view.columns), own, means, view)]


@contextmanager
def adjusted(model: nn.Layer, adjustments: Sequence[Adjustment]) -> Iterator[None]:
    """Inside the block, the model's layers read the adjusted values in place of the parameters."""
    values = {id(each.tensor): each.adjusted() for each in adjustments}
    tables = [_paddle.own_parameters(layer) for layer in model.sublayers(include_self=True)]
    places = [(t, name, p) for t in tables for name, p in t.items() if id(p) in values]
    try:
        for table, name, parameter in places:
            table[name] = values[id(parameter)]
        yield
    finally:
        for table, name, parameter in places:
            table[name] = parameter


def commit(adjustments: Sequence[Adjustment]) -> None:
    """Write the adjusted values into the parameters."""
    with paddle.no_grad():
        for each in adjustments:
            overwrite(each.tensor, each.adjusted())
