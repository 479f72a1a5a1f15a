"""What the benchmarks share. Import it before Paddle, since it sets the thread count."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def limit_processor(threads: int, avx2: bool) -> None:
    """Set every library's thread count and instruction set, which they read as they load."""
    os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads)))
    # Or Paddle's idle threads would spin for 200 ms, on a core that the next side needs.
    os.environ["KMP_BLOCKTIME"] = "1"
    processor = Path("/proc/cpuinfo").read_text()
    if avx2:
        limits = ["MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA"]
        os.environ.update(dict.fromkeys(limits, "AVX2"), SPARSE_LAYERS_ISA="avx2")
    if "AuthenticAMD" in processor:
        # Left alone, MKL uses slow kernels on these, which would flatter the sparse side fourfold.
        os.environ["MKL_DEBUG_CPU_TYPE"] = "7" if "avx512f" in processor and not avx2 else "5"


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def alternate(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Take each timing once a round, in an order that is reversed from round to round."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            times[name].append(sides[name]())
    return times


def compare(label: str, ours: Callable[[], float], base: Callable[[], float], rounds: int) -> None:
    """Alternate two timings, and print the median of their ratios."""
    times = alternate({"base": base, "ours": ours}, rounds)
    ratios = [a / b for a, b in zip(times["ours"], times["base"])]
    low, ratio, high = statistics.quantiles(ratios, n=4)
    base_ms, ours_ms = (1000 * statistics.median(side) for side in times.values())
    print(
        f"{label}: {ratio:.3f}x (quartiles {low:.3f} to {high:.3f}; "
        f"{ours_ms:.1f} ms against {base_ms:.1f} ms)",
        flush=True,
    )
