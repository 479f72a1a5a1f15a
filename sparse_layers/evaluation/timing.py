"""The one timer, for layers, eager models and predictors."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from math import inf

import paddle

from .._paddle import threads


def best_times(
    works: Sequence[Callable[[], object]],
    seconds: float = 0.05,
    rounds: tuple[int, int] = (7, 51),
    repeats: int = 1,
) -> list[float]:
    """Run the functions in turn, and return each one's best seconds: a busy core stalls many.

    There are as many `rounds` as fit in `seconds`, within those bounds. With `repeats`, a function
    runs several times in a row, so that its first run refills the caches.
    """
    best = [inf] * len(works)
    with paddle.no_grad():
        for work in works:  # the first calls allocate
            work()
        end = time.perf_counter() + seconds
        for turn in range(rounds[1]):
            if turn >= rounds[0] and time.perf_counter() > end:
                break
            for index, work in enumerate(works):
                best[index] = min(best[index], *(_seconds(work) for _ in range(repeats)))
    return best


def fastest_thread_count() -> int:
    """Return the number of threads on which a matrix product is fastest.

    It is measured, since a container may show far more cores than it may use.
    """
    square, count = paddle.ones([512, 512], "float32"), 1

    def seconds_on(count: int) -> float:
        with threads.using(count):
            return best_times([lambda: [square @ square for _ in range(4)]], rounds=(3, 3))[0]

    while 2 * count <= (os.cpu_count() or 1) and 1.3 * seconds_on(2 * count) < seconds_on(count):
        count *= 2
    return count


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
