"""The one timer, for layers, eager models and predictors."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from math import inf

import paddle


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


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
