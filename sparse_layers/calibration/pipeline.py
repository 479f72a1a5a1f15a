"""Feeding batches through the pruned model, and the dense one beside it, a layer at a time."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from paddle import Tensor, nn

from .. import _paddle
from .._paddle import threads
from ..model.examples import call, tensors_in
from ..model.interception import intercepting
from .passes import PausablePass

_BUDGET = "SPARSE_LAYERS_CALIBRATION_GB"
_CPU_BYTES = 2 * 10**9
_MOST_PAUSED = 512
_SWEEP_BYTES = 2**25  # of activations, between two returns of freed memory


class LayerCall(NamedTuple):
    """A layer that is about to run."""

    target: int  # the number of its weight
    layer: nn.Layer
    x: Tensor | None


class SequentialPipeline:
    """Each batch waits at the first layer that is not solved yet.

    A batch that does not fit the memory budget runs from the start again for each layer instead.

    Args:
        model: The copy whose weights the caller prunes.
        targets: For each of its layers to stop at, the number of its weight, in the model's order.
        dense: The unpruned tensors by the ids of the copy's, or None if no dense model is needed.
    """

    def __init__(
        self,
        model: nn.Layer,
        targets: Mapping[nn.Layer, int],
        dense: Mapping[int, Tensor] | None,
        batches: Sequence[Any],
    ) -> None:
        self._model, self._targets, self._batches = model, targets, batches
        shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._tensors = [shared] if dense is None else [shared, {**shared, **dense}]
        self._runs = [
            [self._new_run(index, tensors) for tensors in self._tensors]
            for index in range(len(batches))
        ]
        self._budget = _budget(model.parameters()[0])
        self.open = set(targets.values())
        # How often a layer runs may go by the size of the input, so this tries the extremes.
        sizes = [sum(prod(tensor.shape) for tensor in tensors_in(batch)) for batch in batches]
        self._repeats: Counter[int] = Counter()
        for index in sorted({sizes.index(min(sizes)), sizes.index(max(sizes))}):
            calls: list[LayerCall] = []
            self._forward(index, shared, partial(_record_without_input, calls))
            self._repeats |= Counter(now.target for now in calls)

    def next_calls(self) -> Iterator[tuple[LayerCall, LayerCall | None]]:
        """Each batch's next open layer, and the dense model's call of it if that is at hand.

        Batches may have taken different branches. The layer with the lowest number is due.
        """
        held = paused = unswept = 0
        for runs in self._runs:
            for run in runs:
                while not run.finished and (run.stop is None or run.stop.target not in self.open):
                    run.advance()
            pruned, dense = runs[0].stop, runs[-1].stop
            if pruned:
                yield pruned, dense if dense and dense.target == pruned.target else None
            size = sum(run.held for run in runs)
            unswept += size
            if unswept > _SWEEP_BYTES:
                threads.release_memory()
                unswept = 0
            if pruned and held + size <= self._budget and paused < _MOST_PAUSED:
                held, paused = held + size, paused + len(runs)
            else:
                for run in runs:
                    run.abandon()
                    run.finished |= not pruned

    def runs_repeatedly(self, target: int) -> bool:
        return self._repeats[target] > 1

    def all_calls(self, target: int) -> Iterator[tuple[LayerCall, LayerCall | None]]:
        """Every call of a layer that runs several times in a pass. This takes whole passes."""
        for index in range(len(self._batches)):
            found = [self._calls_of(target, index, tensors) for tensors in self._tensors]
            pruned, dense = found[0], found[-1]
            yield from zip(pruned, dense if len(dense) == len(pruned) else [None] * len(pruned))

    def close(self) -> None:
        for run in (run for runs in self._runs for run in runs):
            run.abandon()
        self._runs.clear()

    def _calls_of(self, target: int, index: int, tensors: dict[int, Tensor]) -> list[LayerCall]:
        calls = []

        def record(now: LayerCall) -> None:
            if now.target == target:
                calls.append(now._replace(x=None if now.x is None else now.x.clone()))

        self._forward(index, tensors, record)
        return calls

    def _new_run(self, index: int, tensors: dict[int, Tensor]) -> PausablePass[LayerCall]:
        def work(pause: Callable[[LayerCall], None]) -> None:
            self._forward(
                index, tensors, lambda now: pause(now) if now.target in self.open else None
            )

        return PausablePass(work)

    def _forward(
        self, index: int, tensors: dict[int, Tensor], see: Callable[[LayerCall], None]
    ) -> None:
        # Layers of its own over shared tensors, since a forward may keep state in attributes.
        copies: dict[int, Any] = dict(tensors)
        model = copy.deepcopy(self._model, copies)
        targets = {copies[id(layer)]: (number, layer) for layer, number in self._targets.items()}
        del copies

        def announce(layer: nn.Layer, args: Any, kwargs: Any, forward: Callable[[], Any]) -> Any:
            number, original = targets[layer]
            see(LayerCall(number, original, next(tensors_in([args, kwargs]), None)))
            return forward()

        try:
            with intercepting(targets, announce):
                call(model, self._batches[index])
        except ValueError as error:
            raise ValueError(f"batch {index} of data: {error}") from error.__cause__


def _record_without_input(calls: list[LayerCall], now: LayerCall) -> None:
    calls.append(now._replace(x=None))


def _budget(weight: Tensor) -> float:
    if text := os.environ.get(_BUDGET):
        try:
            return float(text) * 10**9
        except ValueError:
            raise ValueError(f'{_BUDGET} must be a number of gigabytes, got "{text}"') from None
    gpu = _paddle.device_memory(weight)
    return gpu / 4 if gpu else _CPU_BYTES
