"""The losses of distillation: on a model's outputs, and on those of its inner layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn

from ..._utils.tensors import FLOAT_DTYPES
from ...calibration.inputs import channel_axis
from ...data.batches import Batch
from ...data.examples import tensors_in
from ...evaluation.divergence import Divergence, layer_error
from ...evaluation.running import outputs_of
from ...model.interception import intercepting
from ...model.weights import list_layers


class Losses:
    """Compares a student with a teacher.

    Args:
        layers: The student's layers, in the order in which they run. Each is matched with the
            teacher's layer of the same name, if there is one.
    """

    def __init__(
        self,
        student: nn.Layer,
        teacher: nn.Layer,
        layers: Sequence[nn.Layer],
        divergence: Divergence,
    ) -> None:
        self._student, self._teacher, self._divergence = student, teacher, divergence
        names = {named.layer: named.name for named in list_layers(student)}
        by_name = {named.name: named.layer for named in list_layers(teacher)}
        self._pairs = {s: by_name[names[s]] for s in layers if names[s] in by_name}

    def __call__(self, batch: Batch, with_gradients: bool = False) -> tuple[Tensor, Tensor]:
        """Return the loss on the outputs, and that on the layers; later layers count more."""
        with _recording(self._pairs.values()) as targets:
            expected = outputs_of(self._teacher, batch)
        with _recording(self._pairs) as found:
            actual = outputs_of(self._student, batch, with_gradients)
        terms = [
            layer_error(new, old, channel_axis(layer), batch)
            for layer, partner in self._pairs.items()
            for new, old in zip(found[layer], targets[partner])
            if new.shape == old.shape and new.ndim > 1 and 0 not in new.shape
        ]
        outer = self._divergence(actual, expected)
        if not terms:
            return outer, outer
        weights = paddle.arange(1, len(terms) + 1, dtype="float32").square()
        return outer, (paddle.stack(terms) * weights).sum() / weights.sum()


@contextmanager
def _recording(layers: Iterable[nn.Layer]) -> Iterator[dict[nn.Layer, list[Tensor]]]:
    """Yield a list for each layer, which gathers its float outputs inside the block."""
    found: dict[nn.Layer, list[Tensor]] = {layer: [] for layer in layers}

    def record(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
        output = forward()
        # A copy, since the model may go on to change its tensor in place.
        found[layer] += [t.clone() for t in list(tensors_in(output))[:1] if t.dtype in FLOAT_DTYPES]
        return output

    with intercepting(found, record):
        yield found
