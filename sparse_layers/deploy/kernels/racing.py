"""Choosing for the whole model, by timing its saved programs in Paddle's predictor.

A layer's own time misleads: between a dense convolution and a kernel, oneDNN converts the layout.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn, static

from ... import _paddle
from ..._paddle.operators import is_value
from ..._utils import files
from ..._utils.copying import deep_copy
from ...model.examples import arguments_of, as_tensors
from ...model.weights import list_layers
from ...reporting import Acceleration
from ..exporting import export
from . import layers
from .choosing import MIN_SPEEDUP, Choice

_MIN_WORK = 20_000_000  # multiply-adds; a smaller model's time is mostly the predictor's overhead
FAILURES = (ValueError, OSError, subprocess.SubprocessError)
_TIMEOUT = 600
_TIMER = f"from {__package__}.predictors import main; main()"


def choose_for_model(
    model: nn.Layer, example: Any, by_layer: list[Choice]
) -> tuple[list[Choice], Acceleration]:
    """Return the choices that make the fastest program, and how to serve it.

    If the model cannot be saved and served, the choices stay as they are, and the record says why.
    """
    if sum(choice.work for choice in by_layer) < _MIN_WORK:
        return by_layer, Acceleration()
    slower = "the whole model is faster without sparse kernels"
    plans = {
        "dense": [c if c.packed is None else c.left_dense(slower) for c in by_layer],
        "by layer": by_layer,
    }
    if all_convolutions := _with_all_convolutions(model, by_layer):
        plans["all convolutions"] = all_convolutions
    try:
        times = race(model, example, plans)
    except FAILURES as error:
        return by_layer, Acceleration(serving=cause_of(error))
    best = {name: min(by_setting.values()) for name, by_setting in times.items()}
    name = min(list(plans)[1:], key=best.__getitem__)
    # Int8 was asked for, and it also makes the files small.
    is_float32 = all(choice.entry.precision != "int8" for choice in by_layer)
    if is_float32 and best["dense"] * MIN_SPEEDUP < best[name]:
        name = "dense"
    return plans[name], advice(times[name], best["dense"])


def race(
    model: nn.Layer, example: Any, plans: dict[str, list[Choice]]
) -> dict[str, dict[bool, float]]:
    """Return each plan's seconds in the predictor, by whether oneDNN is on."""
    with files.scratch_folder() as folder:
        programs = Race(folder, example)
        for choices in plans.values():
            trial = _paddle.untraced_copy(model, deep_copy)
            named_layers = list_layers(trial)
            for choice in choices:
                choice.apply(named_layers)
            programs.enter(trial)
        return dict(zip(plans, programs.run()))


class Race:
    """Models that are saved in a folder, to be timed against each other on one example."""

    def __init__(self, folder: Path, example: Any) -> None:
        self._folder, self._example, self._prefixes = folder, example, list[str]()

    def enter(self, model: nn.Layer) -> None:
        flat, prefix = _FlatInputs(model, self._example), self._folder / str(len(self._prefixes))
        export(flat, prefix, [list(map(static.InputSpec.from_tensor, flat.tensors(), flat.names))])
        arrays: dict[str, Any] = {n: t.numpy() for n, t in zip(flat.names, flat.tensors())}
        np.savez(self._folder / "inputs.npz", **arrays)
        self._prefixes.append(str(prefix))

    def run(self) -> list[dict[bool, float]]:
        """Return each model's seconds, by whether oneDNN is on.

        The predictors run in another process: they set its thread count, log, and can crash it.
        """
        inputs, result = self._folder / "inputs.npz", self._folder / "times.json"
        command = [sys.executable, "-c", _TIMER, str(inputs), str(result), *self._prefixes]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        done = subprocess.run(command, env=environment, capture_output=True, timeout=_TIMEOUT)
        if not result.exists():
            raise ValueError(f"its process ended with code {done.returncode}")
        return list(map(dict, json.loads(result.read_bytes())))


def cause_of(error: Exception) -> str:
    """Return a line for the report on why a race failed."""
    return f"not timed in the predictor: {str(error).strip().splitlines()[-1].strip()}"


class _FlatInputs(nn.Layer):
    """Calls a model as an example does, from a list of the example's tensors, and lists outputs."""

    def __init__(self, model: nn.Layer, example: Any) -> None:
        super().__init__()
        self.model, self.example = model, arguments_of(as_tensors(example, model))
        self.names = [f"input_{index}" for index in range(len(self.tensors()))]

    def tensors(self) -> list[paddle.Tensor]:
        return list(filter(_paddle.is_eager, paddle.utils.flatten(self.example)))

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
        return list(filter(is_value, paddle.utils.flatten(outputs)))


def _with_all_convolutions(model: nn.Layer, choices: list[Choice]) -> list[Choice] | None:
    """Return the choices with every remaining convolution on a kernel too; None if none remains."""
    named_layers, changed = list_layers(model), list(choices)
    for index, choice in enumerate(choices):
        layer = named_layers[choice.places[0]].layer
        if choice.can_run and choice.packed is None and isinstance(layer, nn.Conv2D):
            note = "chosen for the whole model's speed"
            changed[index] = choice.on_kernel(layers.pack_weight(layer), "float32", note)
    return changed if any(a is not b for a, b in zip(changed, choices)) else None


def advice(seconds: dict[bool, float], dense: float) -> Acceleration:
    """Return the record of the faster setting, from the times by whether oneDNN is on."""
    onednn = min(seconds, key=seconds.__getitem__)
    if False in seconds and seconds[False] < 1.02 * seconds[onednn]:
        onednn = False  # which starts sooner and needs less memory
    setting = "enable_mkldnn" if onednn else "disable_mkldnn"
    other = f"{1000 * seconds[not onednn]:.3g} ms" if len(seconds) > 1 else "a failure"
    return Acceleration(
        onednn=onednn,
        serving=f"serve with config.{setting}(): {1000 * seconds[onednn]:.3g} ms in the predictor, "
        f"against {other} {'without' if onednn else 'with'} oneDNN and {1000 * dense:.3g} ms dense",
    )
