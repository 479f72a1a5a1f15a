"""What the benchmarks share. Import it before Paddle, since it sets the thread count."""

from __future__ import annotations

import os
import statistics
import time
from typing import Callable

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def compare(label: str, ours: Callable[[], float], base: Callable[[], float], rounds: int) -> None:
    """Alternate two timings, swapping which goes first, and print the median of their ratios."""
    pairs = []
    for turn in range(rounds):
        times = {side: side() for side in ((ours, base) if turn % 2 else (base, ours))}
        pairs.append((times[ours], times[base]))
    low, ratio, high = statistics.quantiles([a / b for a, b in pairs], n=4)
    ours_ms, base_ms = (1000 * statistics.median(side) for side in zip(*pairs))
    print(
        f"{label}: {ratio:.3f}x (quartiles {low:.3f} to {high:.3f}; "
        f"{ours_ms:.1f} ms against {base_ms:.1f} ms)",
        flush=True,
    )
