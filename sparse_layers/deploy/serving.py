"""Running and timing live models as they would be served, and the advice that follows."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import paddle
from paddle import nn, static

from .. import _paddle
from .._paddle import saved
from .._paddle.operators import is_value
from ..data.batches import Batch
from ..data.examples import arguments_of, as_tensors, is_tensor_or_array, tensors_in
from ..evaluation.metrics import Reference, changed_values
from ..evaluation.onnx_runtime import OnnxSession
from ..evaluation.predictors import (
    PLACEMENT_PASS,
    OneDnn,
    Predictor,
    Served,
    ServedTimes,
    served_times,
)
from ..evaluation.timing import best_times
from ..graph.files import find_program, program_file
from ..reporting import Acceleration
from ..tracing.saving import is_from_pdmodel
from .exporting import export

_SETTINGS = {
    OneDnn.OFF: "config.disable_mkldnn()",
    OneDnn.ON: "config.enable_mkldnn()",
    OneDnn.UNPLACED: f'config.enable_mkldnn() and config.delete_pass("{PLACEMENT_PASS}")',
}


class Exports:
    """Models that are exported into a folder, to be run and timed as they would be served.

    A model that was loaded from a `.pdmodel` stays in that format, as the commands write it.

    Args:
        batches: Data that they must take too. Sizes that differ among these stay open.
        as_onnx: Whether they are served by ONNX Runtime, and not by Paddle's predictor.

    Attributes:
        example: The input that they are timed on.
        failure: A line for the report, once a model could not be saved or served.
    """

    def __init__(
        self, folder: Path, example: Any, batches: Sequence[Batch] = (), as_onnx: bool = False
    ) -> None:
        self._folder, self.example, self._batches = folder, example, batches
        self.as_onnx, self._models = as_onnx, list[Served]()
        self.failure: str | None = None
        self._keeps_pdmodel = False

    def add(self, model: nn.Layer) -> nn.Layer:
        """Return the model's export if that takes all the batches, and else the model itself.

        ONNX has no such way out, since only its runtime can judge it: any failure raises.
        """
        if self.as_onnx and not isinstance(model, Served):
            model = self._checked(self._exported(model, self._batches), model)
        if isinstance(model, Served):
            self._models.append(model)
            return model
        if not self.failure and self._batches:
            try:
                self._models.append(self._checked(self._exported(model, self._batches), model))
                return self._models[-1]
            except (ValueError, OSError):
                self._batches = ()
        if not self.failure:
            with self._noting_failure():
                self._models.append(self._exported(model, ()))
        return model

    def keep_first(self, count: int) -> None:
        """Forget all later models."""
        del self._models[count:]

    def notes(self) -> list[str]:
        """Return a line for each thing that had to be done in eager mode."""
        if self.failure:
            return [f"scored and timed in eager mode; {self.failure}"]
        return [] if self._batches else ["scored in eager mode: no one export takes all the data"]

    def times(self) -> list[ServedTimes]:
        """Return each model's times, or none after a failure. Each keeps its best setting."""
        times: dict[Served, ServedTimes] = {}
        programs = [model for model in self._models if isinstance(model, Predictor)]
        if programs and not self.failure:
            with self._noting_failure():
                times |= zip(programs, served_times(programs, self.example))
        if self.failure:
            return []
        for program in programs:
            program.onednn = best_setting(times[program])
        if others := [model for model in self._models if model not in times]:
            works = [partial(model.outputs_for, model.feed_for(self.example)) for model in others]
            found = best_times(works, 3, (3, 100), 2)
            times |= {model: {OneDnn.OFF: seconds} for model, seconds in zip(others, found)}
        for model in self._models:
            model.close()
        return [times[model] for model in self._models]

    def advice(self, seconds: ServedTimes, dense: float) -> Acceleration:
        """Return the record of a model's best setting, given its times and the dense one's best."""
        best = best_setting(seconds)
        others = [time for setting, time in seconds.items() if setting != best]
        other = f"{1000 * min(others):.3g} ms" if others else "a failure"
        form = "; that is as a .pdmodel, which export writes with pdmodel=True"
        return Acceleration(
            onednn=bool(best),
            serving=f"serve with {_SETTINGS[best]}: {1000 * seconds[best]:.3g} ms in the "
            f"predictor, against {other} {'without' if best else 'with'} oneDNN and "
            f"{1000 * dense:.3g} ms dense{form * self._keeps_pdmodel}",
        )

    def _exported(self, model: nn.Layer, batches: Sequence[Batch]) -> Served:
        flat, prefix = _FlatInputs(model, self.example), self._folder / str(len(self._models))
        tensors, others = _leaves(flat.example)
        shapes = [list(tensor.shape) for tensor in tensors]
        for batch in batches:
            own, settings = _leaves(arguments_of(batch.inputs))
            if settings != others or [t.ndim for t in own] != list(map(len, shapes)):
                raise ValueError("the batches differ in more than their sizes")
            shapes = [
                [n if n == m else -1 for n, m in zip(s, t.shape)] for s, t in zip(shapes, own)
            ]
        named = enumerate(zip(shapes, tensors))
        specs = [[static.InputSpec(s, t.dtype, f"input_{i}") for i, (s, t) in named]]
        path = prefix.with_suffix(".onnx") if self.as_onnx else prefix
        # The predictor optimises the two formats differently, and oneDNN may work on only one.
        self._keeps_pdmodel = not (self.as_onnx or saved.records_keys()) and is_from_pdmodel(model)
        export(flat, path, specs, pdmodel=self._keeps_pdmodel)
        served = OnnxSession(path) if self.as_onnx else Predictor(program_file(prefix))
        served.arrange = _flattened
        return served

    def _checked(self, exported: Served, model: nn.Layer) -> Served:
        """Raise ValueError if tracing has fixed a size or a branch that differs in the data."""
        if self._models:  # the first model has shown that, and int8 would round differently
            return exported
        ends = [end(self._batches, key=lambda batch: batch.size) for end in (min, max)]
        found = Reference(model, ends, changed_values(0.1, 0.1)).compare(exported)
        if found.is_reshaped or (found.loss or 0) > 0.5:
            raise ValueError("the export gives other outputs")
        return exported

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, subprocess.SubprocessError) as error:
            cause = str(error).strip().splitlines()[-1].strip()
            self.failure = f"not timed in the predictor: {cause}"


def opened(path: Path) -> Served:
    """Return an exported model in its runtime, from an ONNX file or as `find_program` takes it."""
    return OnnxSession(path) if path.suffix.lower() == ".onnx" else Predictor(find_program(path))


def size_of(model: nn.Layer) -> int:
    """Return the bytes of a model's tensors, as they are exported."""
    if isinstance(model, Served):
        return model.size
    return sum(prod(tensor.shape) * tensor.element_size() for tensor in _paddle.tensors_of(model))


def best_setting(seconds: ServedTimes) -> OneDnn:
    """Return the fastest setting. In a near tie, no oneDNN starts sooner and needs less memory."""
    best = min(seconds, key=seconds.__getitem__)
    return OneDnn.OFF if seconds[OneDnn.OFF] < 1.02 * seconds[best] else best


def _leaves(arguments: tuple[Any, Any]) -> tuple[list[Any], list[str]]:
    """Return the tensors or arrays in a call's arguments, and all else in them as text."""
    leaves = paddle.utils.flatten(arguments)
    others = [repr(leaf) for leaf in leaves if not is_tensor_or_array(leaf)]
    return list(filter(is_tensor_or_array, leaves)), [*sorted(arguments[1]), *others]


def _flattened(example: Any) -> dict[str, Any]:
    """Return an example as the export of a `_FlatInputs` takes it."""
    tensors, _ = _leaves(arguments_of(example))
    return {f"input_{index}": each for index, each in enumerate(tensors)}


class _FlatInputs(nn.Layer):
    """Calls a model as an example does, from a list of the example's tensors, and lists outputs."""

    def __init__(self, model: nn.Layer, example: Any) -> None:
        super().__init__()
        self.model, self.example = model, arguments_of(as_tensors(example, model))

    def forward(self, inputs: list[Any]) -> list[Any]:
        args, kwargs = self._filled_with(inputs)
        return self._values_in(self.model(*args, **kwargs))

    @paddle.jit.not_to_static
    def _filled_with(self, inputs: list[Any]) -> Any:
        rest = iter(inputs)
        return paddle.utils.map_structure(
            lambda leaf: next(rest) if _paddle.is_eager(leaf) else leaf, self.example
        )

    @paddle.jit.not_to_static
    def _values_in(self, outputs: Any) -> list[Any]:
        return list(tensors_in(outputs, is_value))
