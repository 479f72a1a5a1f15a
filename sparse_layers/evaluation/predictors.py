"""Running and timing exported models in Paddle's predictor."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import saved
from .._utils import files
from .._utils.arrays import Array
from ..data.examples import arguments_of
from ..graph.files import program_file, with_suffix
from .timing import best_times

ServedTimes = dict[bool, float]  # seconds by whether oneDNN is on, for the settings that work

_TIMEOUT = 600
_TIMER = f"from {__name__} import _time_and_write; _time_and_write()"


class Predictor:
    """Paddle's predictor for an exported model's prefix, with the thread count of eager mode."""

    def __init__(self, prefix: Path, onednn: bool = False) -> None:
        paths = program_file(prefix), with_suffix(prefix, saved.PARAMS)
        config = paddle.inference.Config(*map(str, paths))
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(int(os.environ.get("OMP_NUM_THREADS") or 1))
        if onednn:
            config.enable_mkldnn()
        elif hasattr(config, "disable_mkldnn"):  # before Paddle 3, it is off unless enabled
            config.disable_mkldnn()
        self._predictor = paddle.inference.create_predictor(config)

    def run(self, example: Any) -> None:
        """Run the model on its inputs, which are given in order or by name."""
        (args, kwargs), names = arguments_of(example), self._predictor.get_input_names()
        given = {**dict(zip(names, args)), **kwargs}
        for name in names:
            self._predictor.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(given[name]))
        self._predictor.run()

    def outputs(self, example: Any) -> list[Tensor]:
        self.run(example)
        handles = map(self._predictor.get_output_handle, self._predictor.get_output_names())
        return [paddle.to_tensor(handle.copy_to_cpu()) for handle in handles]


def served_times(prefixes: Sequence[Path], inputs: Mapping[str, Array]) -> list[ServedTimes]:
    """Time exported models against each other on the same inputs.

    The predictors run in another process: they set its thread count, log, and can crash it.

    Raises:
        ValueError: If that process fails.
        subprocess.TimeoutExpired: If it hangs.
    """
    with files.scratch_folder() as folder:
        given, result = folder / "inputs.npz", folder / "times.json"
        np.savez(given, **dict[str, Any](inputs))
        command = [sys.executable, "-c", _TIMER, *map(str, (given, result, *prefixes))]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        done = subprocess.run(command, env=environment, capture_output=True, timeout=_TIMEOUT)
        if not result.exists():
            raise ValueError(f"its process ended with code {done.returncode}")
        return list(map(dict, json.loads(result.read_bytes())))


def _time_and_write() -> None:
    """Do the work of `served_times`. Importing the package has loaded the built kernels."""
    given, result, *prefixes = sys.argv[1:]
    inputs, works = dict(np.load(given)), {}
    for prefix in prefixes:
        works[prefix, False] = partial(Predictor(Path(prefix)).run, inputs)
        with suppress(Exception):  # oneDNN refuses some programs, and some builds lack it
            predictor = Predictor(Path(prefix), onednn=True)
            predictor.run(inputs)
            works[prefix, True] = partial(predictor.run, inputs)
    times, by_prefix = best_times(list(works.values()), 3.0, (3, 15), repeats=2), defaultdict(list)
    for (prefix, onednn), seconds in zip(works, times):
        by_prefix[prefix].append((onednn, seconds))
    Path(result).write_text(json.dumps(list(by_prefix.values())))
