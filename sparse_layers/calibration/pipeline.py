"""Feeding batches through the pruned model, and the dense one beside it, a layer at a time."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from .. import _paddle
from .._paddle import threads
from .._utils.copying import deep_copy
from ..data.batches import Batch
from ..data.examples import tensors_in
from ..evaluation.running import call
from ..model.interception import intercepting
from .passes import PausablePass
from .residuals import Residual

_BUDGET_VARIABLE = "SPARSE_LAYERS_CALIBRATION_GB"
_CPU_BYTES = 2 * 10**9
_MAX_PAUSED = 512
_RELEASE_BYTES = 2**25  # of activations, after which freed memory is returned to the system


class LayerCall(NamedTuple):
    """A call of a layer that is about to run, with its first tensor argument `x`."""

    target: int  # the number of its weight
    layer: nn.Layer
    x: Tensor | None
    batch: int
    residual: Tensor | None = None  # what its outputs will be added to, in their units


class SequentialPipeline:
    """Runs all batches through a model, pausing each at its first layer that is not solved yet.

    A batch that does not fit the memory budget runs from the start again for each layer instead.

    Args:
        model: The copy whose weights the caller prunes.
        targets: Maps each layer to pause at to its weight's number, counted in the model's order.
        dense: Maps the id of a tensor in `model` to its unpruned values. None if no dense model
            is needed.
        residuals: Where to find the residual of each target layer that has one.

    Attributes:
        open: The numbers of the weights that are not solved yet. The caller removes solved ones.
    """

    def __init__(
        self,
        model: nn.Layer,
        targets: Mapping[nn.Layer, int],
        dense: Mapping[int, Tensor] | None,
        batches: Sequence[Batch],
        residuals: Mapping[nn.Layer, Residual],
    ) -> None:
        self._residuals = residuals
        self._model, self._targets, self._batches = model, targets, batches
        shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._tensors = [shared] if dense is None else [shared, {**shared, **dense}]
        self._passes = [
            [self._new_pass(index, tensors) for tensors in self._tensors]
            for index in range(len(batches))
        ]
        self._memory_budget = _memory_budget(model.parameters()[0])
        self.open = set(targets.values())
        # How often a layer runs may depend on the input size, so try the smallest and largest.
        sizes = [batch.size for batch in batches]
        self._repeats: Counter[int] = Counter()
        for index in sorted({sizes.index(min(sizes)), sizes.index(max(sizes))}):
            calls: list[LayerCall] = []
            self._forward(index, shared, partial(_record_without_input, calls))
            self._repeats |= Counter(layer_call.target for layer_call in calls)

    def next_calls(self) -> Iterator[tuple[LayerCall, LayerCall | None]]:
        """Advance each batch to its next unsolved layer, and yield that call.

        Each call is paired with the dense model's call for the same weight, or with None. Batches
        may take different branches; the caller solves the weight with the lowest number first.
        """
        held = paused = bytes_since_release = 0
        for passes in self._passes:
            for batch_pass in passes:
                while not batch_pass.finished and (
                    batch_pass.stop is None or batch_pass.stop.target not in self.open
                ):
                    batch_pass.advance()
            pruned, dense = passes[0].stop, passes[-1].stop
            if pruned:
                yield pruned, dense if dense and dense.target == pruned.target else None
            size = sum(batch_pass.held for batch_pass in passes)
            bytes_since_release += size
            if bytes_since_release > _RELEASE_BYTES:
                threads.release_memory()
                bytes_since_release = 0
            if pruned and held + size <= self._memory_budget and paused < _MAX_PAUSED:
                held, paused = held + size, paused + len(passes)
            else:
                for batch_pass in passes:
                    batch_pass.abandon()
                    batch_pass.finished |= not pruned

    def runs_repeatedly(self, target: int) -> bool:
        """Whether weight number `target` is used more than once in a forward pass."""
        return self._repeats[target] > 1

    def all_calls(self, target: int) -> Iterator[tuple[LayerCall, LayerCall | None]]:
        """Yield every call that uses weight number `target`, with the dense model's call or None.

        This runs each batch to the end, so it is meant for layers that run several times in a pass.
        """
        for index in range(len(self._batches)):
            found = [self._calls_of(target, index, tensors) for tensors in self._tensors]
            pruned, dense = found[0], found[-1]
            yield from zip(pruned, dense if len(dense) == len(pruned) else [None] * len(pruned))

    def close(self) -> None:
        """Abandon all paused passes, which ends their threads."""
        for batch_pass in (batch_pass for passes in self._passes for batch_pass in passes):
            batch_pass.abandon()
        self._passes.clear()

    def _calls_of(self, target: int, index: int, tensors: dict[int, Tensor]) -> list[LayerCall]:
        """Run batch `index` to the end, and return the calls that use weight number `target`."""
        calls = []

        def record(layer_call: LayerCall) -> None:
            if layer_call.target == target:
                calls.append(
                    layer_call._replace(x=None if layer_call.x is None else layer_call.x.clone())
                )

        self._forward(index, tensors, record)
        return calls

    def _new_pass(self, index: int, tensors: dict[int, Tensor]) -> PausablePass[LayerCall]:
        """Return a forward pass of batch `index` that pauses before each unsolved layer."""

        def work(pause: Callable[[LayerCall], None]) -> None:
            self._forward(
                index,
                tensors,
                lambda layer_call: pause(layer_call) if layer_call.target in self.open else None,
            )

        return PausablePass(work)

    def _forward(
        self, index: int, tensors: dict[int, Tensor], on_call: Callable[[LayerCall], None]
    ) -> None:
        """Run batch `index` with these `tensors`, calling `on_call` before each target layer."""
        # Copy the layers but share the tensors, since a forward may keep state in attributes.
        copies: dict[int, Any] = dict(tensors)
        model = deep_copy(self._model, copies)
        targets = {copies[id(layer)]: (number, layer) for layer, number in self._targets.items()}
        sources = defaultdict(list)
        for layer, residual in self._residuals.items():
            sources[copies[id(residual.source)]].append((layer, residual))
        del copies
        found: dict[nn.Layer, Tensor] = {}

        def note(layer: nn.Layer, tensor: Any, is_output: bool) -> None:
            for reader, residual in sources.get(layer, ()):
                if residual.is_output == is_output:
                    factors = paddle.to_tensor(residual.factors.astype("float32"))
                    found[reader] = tensor.astype("float32") * factors

        def announce(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
            note(layer, x := next(tensors_in([args, kwargs]), None), is_output=False)
            if layer in targets:
                number, original = targets[layer]
                on_call(LayerCall(number, original, x, index, found.get(original)))
                found.pop(original, None)
            note(layer, output := forward(), is_output=True)
            return output

        try:
            with intercepting([*targets, *sources], announce):
                call(model, self._batches[index].inputs)
        except ValueError as error:
            raise ValueError(f"batch {index} of data: {error}") from error.__cause__


def _record_without_input(calls: list[LayerCall], layer_call: LayerCall) -> None:
    calls.append(layer_call._replace(x=None, residual=None))


def _memory_budget(weight: Tensor) -> float:
    """Return how many bytes paused passes may hold.

    The environment variable comes first, then a quarter of the GPU's memory, then a CPU default.
    """
    if text := os.environ.get(_BUDGET_VARIABLE):
        try:
            return float(text) * 10**9
        except ValueError:
            raise ValueError(
                f'{_BUDGET_VARIABLE} must be a number of gigabytes, got "{text}"'
            ) from None
    gpu = _paddle.device_memory(weight)
    return gpu / 4 if gpu else _CPU_BYTES
