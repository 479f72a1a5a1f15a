"""Running and timing exported models in Paddle's predictor."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._paddle import saved
from .._utils import files
from .._utils.arrays import Array
from .._utils.tensors import to_array
from ..data.examples import arguments_of
from ..data.padding import INPUT_NAMES
from ..graph import screening
from ..graph.files import weights_file
from ..graph.graph import Input
from ..graph.reading import parse_graph
from .metrics import relative_error
from .timing import best_times

_TIMEOUT, _CACHED_SHAPES = 600, 10
_WRONG = 0.2  # an error that not even another rounding to int8 explains
_TIMER = f"from {__name__} import _time_and_write; _time_and_write()"
PLACEMENT_PASS = "onednn_placement_pass"


class OneDnn(IntEnum):
    """A predictor's setting. Paddle 3.3 fails on a model that upsamples unless it is `UNPLACED`."""

    OFF = 0
    ON = 1
    UNPLACED = 2  # on, without `PLACEMENT_PASS`


ServedTimes = Mapping[OneDnn, float]  # seconds, for the settings that work


class Served(nn.Layer):
    """An exported model's file as a layer, which takes its inputs in order or by name.

    Attributes:
        size: The bytes of its tensors.
        arrange: Turns what it is called with into an example of its own inputs.
    """

    def __init__(self, program: Path, inputs: Sequence[Input], size: int) -> None:
        super().__init__()
        self.program, self.inputs, self.size = program, list(inputs), size
        self.arrange: Callable[[Any], Any] = lambda example: example
        setattr(self, INPUT_NAMES, [spec.name for spec in self.inputs])

    def feed_for(self, example: Any) -> dict[str, Array]:
        """Return an example's array for each input, in that input's dtype."""
        (args, kwargs), names = arguments_of(self.arrange(example)), getattr(self, INPUT_NAMES)
        if len(names) == len(kwargs) == 1 and not args:  # whatever another export has named it
            args, kwargs = tuple(kwargs.values()), {}
        given = {**dict(zip(names, args)), **kwargs}
        if not given.keys() >= set(names) or len(args) > len(names):
            raise ValueError(f'"{self.program}" takes {names}, got {list(kwargs) or len(args)}')
        feed = {}
        for name, shape, dtype in self.inputs:
            array = to_array(given[name]) if isinstance(given[name], Tensor) else given[name]
            feed[name] = array = np.array(array, dtype, order="C")
            if array.ndim != len(shape):  # which can crash the predictor
                raise ValueError(f'"{name}" must have the shape {list(shape)}, got {array.shape}')
        return feed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = list(map(paddle.to_tensor, self.outputs_for(self.feed_for(kwargs or args))))
        return outputs if len(outputs) > 1 else outputs[0]

    def outputs_for(self, feed: Mapping[str, Array]) -> list[Array]:
        raise NotImplementedError

    def close(self) -> None:
        """Free the runtime's memory until the next call."""
        self.__dict__.pop("_opened", None)


class Predictor(Served):
    """A saved program in Paddle's predictor.

    Attributes:
        onednn: The setting that it runs under. `served_times` finds the best that works.

    Raises:
        ValueError: If the files are damaged, or the program is unsafe to run.
    """

    def __init__(self, program: Path) -> None:
        graph = parse_graph(program)
        screening.check_safe(program, graph)
        super().__init__(program, graph.inputs, sum(a.nbytes for a in graph.tensors.values()))
        self.onednn, self.needs_kernels = OneDnn.OFF, screening.needs_kernels(graph)

    def outputs_for(self, feed: Mapping[str, Array]) -> list[Array]:
        _run(self._opened, feed)
        return _outputs(self._opened)

    @cached_property
    def _opened(self) -> Any:
        return _open(self.program, self.onednn)


def serving_threads() -> int:
    """Return the thread count of eager mode, with which exported models are run too."""
    return int(os.environ.get("OMP_NUM_THREADS") or 1)


def _open(program: Path, onednn: OneDnn, is_one_of_many: bool = False) -> Any:
    """Return Paddle's predictor for a program's file."""
    config, weights = paddle.inference.Config(), weights_file(program)
    if weights:
        config.set_model(str(program), str(weights))
    else:
        config.set_model(str(program.parent))
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(serving_threads())
    if is_one_of_many and program.suffix != saved.PIR:
        config.enable_memory_optim()  # or the old IR keeps every activation
    if onednn:
        config.enable_mkldnn()
        config.set_mkldnn_cache_capacity(_CACHED_SHAPES)
    elif hasattr(config, "disable_mkldnn"):  # before Paddle 3, it is off unless enabled
        config.disable_mkldnn()
    if onednn is OneDnn.UNPLACED:
        config.delete_pass(PLACEMENT_PASS)
    return paddle.inference.create_predictor(config)


def _run(predictor: Any, feed: Mapping[str, Array]) -> None:
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(feed[name])
    predictor.run()


def _outputs(predictor: Any) -> list[Array]:
    return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]


def served_times(models: Sequence[Predictor], example: Any) -> list[ServedTimes]:
    """Time exported models against each other on one example, under each setting that works.

    The predictors run in another process: they set its thread count, log, and can crash it. If one
    does so with oneDNN, the process starts again without that setting for that model.

    Raises:
        ValueError: If that process fails for another reason.
        subprocess.TimeoutExpired: If it hangs.
    """
    with files.scratch_folder() as folder:
        for index, model in enumerate(models):
            np.savez(folder / f"{index}.npz", *model.feed_for(example).values())
        command = [sys.executable, "-c", _TIMER, str(folder), *(str(m.program) for m in models)]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        while not (folder / "times.json").exists():
            failed = set(folder.glob("*.failed"))
            done = subprocess.run(command, env=environment, capture_output=True, timeout=_TIMEOUT)
            if not (folder / "times.json").exists() and failed == set(folder.glob("*.failed")):
                raise ValueError(f"its process ended with code {done.returncode}")
        times = json.loads((folder / "times.json").read_bytes())
        return [{OneDnn(setting): seconds for setting, seconds in own} for own in times]


def _time_and_write() -> None:
    """Do the work of `served_times`. Importing the package has loaded the built kernels."""
    folder, *programs = map(Path, sys.argv[1:])
    works = {}
    for index, program in enumerate(programs):
        names = (spec.name for spec in parse_graph(program).inputs)
        feed = dict(zip(names, np.load(folder / f"{index}.npz").values()))
        open_as = partial(_open, program, is_one_of_many=True)
        works[index, OneDnn.OFF] = partial(_run, plain := open_as(OneDnn.OFF), feed)
        _run(plain, feed)
        for setting in (OneDnn.ON, OneDnn.UNPLACED):
            mark = folder / f"{index}-{setting.name}.failed"
            if not mark.exists() and (index, OneDnn.ON) not in works:
                mark.touch()  # which stays if the process crashes
                with suppress(Exception):  # oneDNN refuses some programs, and some builds lack it
                    _run(predictor := open_as(setting), feed)
                    pairs = zip(_outputs(predictor), _outputs(plain))
                    errors = (
                        relative_error(a, b) for a, b in pairs if a.shape == b.shape and a.size
                    )
                    if not any(error > _WRONG for error in errors):
                        works[index, setting] = partial(_run, predictor, feed)
                        mark.unlink()
    times: list[list[tuple[int, float]]] = [[] for _ in programs]
    for (index, setting), seconds in zip(works, best_times(list(works.values()), 3, (3, 100), 2)):
        times[index].append((setting, seconds))
    (folder / "times.json").write_text(json.dumps(times))
