"""Timing a sparse kernel against Paddle's dense operator."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import paddle
from paddle import Tensor

Forward = Callable[[Tensor], object]

_MIN_ROUNDS, _MAX_ROUNDS = 7, 51
_SECONDS = 0.05  # for each layer, unless the minimum number of rounds takes longer


def speedup(dense: Forward, sparse: Forward, shapes: Mapping[tuple[int, ...], int]) -> float:
    """Return dense time divided by sparse time. `shapes` maps each input shape to its call count.

    The fastest round of each is used, because a busy core can stall most rounds of a short timing.
    """
    inputs = [(paddle.ones(shape, "float32"), calls) for shape, calls in shapes.items()]

    def seconds(forward: Forward) -> float:
        total = 0.0
        for x, calls in inputs:
            start = time.perf_counter()
            forward(x)
            total += calls * (time.perf_counter() - start)
        return total

    rounds: list[tuple[float, float]] = []
    with paddle.no_grad():
        seconds(dense), seconds(sparse)  # the first calls allocate
        end = time.perf_counter() + _SECONDS
        while len(rounds) < (_MAX_ROUNDS if time.perf_counter() < end else _MIN_ROUNDS):
            rounds.append((seconds(dense), seconds(sparse)))
    dense_times, sparse_times = zip(*rounds)
    return min(dense_times) / min(sparse_times)
