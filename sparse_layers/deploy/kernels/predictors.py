"""Timing saved programs in Paddle's predictor. `racing` runs this in a process of its own."""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ..._paddle import saved
from ..._utils.arrays import Array
from ...graph.files import program_file, with_suffix
from .building import load_kernels

_MIN_ROUNDS, _MAX_ROUNDS = 3, 15
_SECONDS = 3.0


def main() -> None:
    """Take an `.npz` of inputs, a file for the result, and prefixes, from the command line.

    For each program, the result lists (whether oneDNN is on, seconds) for the settings that work.
    """
    inputs_file, result, *prefixes = sys.argv[1:]
    load_kernels()
    inputs, runs = dict(np.load(inputs_file)), {}
    for prefix in prefixes:
        runs[prefix, False] = _warmed_up(Path(prefix), inputs, onednn=False)
        with suppress(Exception):  # oneDNN refuses some programs, and some builds lack it
            runs[prefix, True] = _warmed_up(Path(prefix), inputs, onednn=True)
    times: dict[tuple[str, bool], list[float]] = {key: [] for key in runs}
    end = time.perf_counter() + _SECONDS
    for turn in range(_MAX_ROUNDS):
        if turn >= _MIN_ROUNDS and time.perf_counter() > end:
            break
        for key, run in runs.items():
            times[key].append(min(run(), run()))  # the first refills the caches
    pairs = [
        [(k[1], statistics.median(t)) for k, t in times.items() if k[0] == p] for p in prefixes
    ]
    Path(result).write_text(json.dumps(pairs))


def open_predictor(prefix: Path, onednn: bool) -> Any:
    """Return Paddle's predictor for a saved program, with the thread count of eager mode."""
    files = program_file(prefix), with_suffix(prefix, saved.PARAMS)
    config = paddle.inference.Config(*map(str, files))
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(int(os.environ.get("OMP_NUM_THREADS") or 1))
    if onednn:
        config.enable_mkldnn()
    elif hasattr(config, "disable_mkldnn"):  # before Paddle 3, it is off unless enabled
        config.disable_mkldnn()
    return paddle.inference.create_predictor(config)


def run_predictor(predictor: Any, inputs: Mapping[str, Array]) -> None:
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(inputs[name]))
    predictor.run()


def _warmed_up(prefix: Path, inputs: Mapping[str, Array], onednn: bool) -> Callable[[], float]:
    """Return a function that runs the program and gives the seconds, after one such run."""
    predictor = open_predictor(prefix, onednn)

    def run() -> float:
        start = time.perf_counter()
        run_predictor(predictor, inputs)
        return time.perf_counter() - start

    run()
    return run
