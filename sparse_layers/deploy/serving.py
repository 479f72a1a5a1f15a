"""Timing live models as they would be served, and the advice on serving that follows."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle
from paddle import nn, static

from .. import _paddle
from .._paddle.operators import is_value
from .._utils.arrays import Array
from ..data.examples import arguments_of, as_tensors
from ..evaluation.predictors import ServedTimes, served_times
from ..reporting import Acceleration
from .exporting import export


class Exports:
    """Models that are exported into a folder, to be timed against each other on one example.

    Attributes:
        failure: A line for the report, once a model could not be saved or served.
    """

    def __init__(self, folder: Path, example: Any) -> None:
        self._folder, self._example = folder, example
        self._prefixes, self._inputs = list[Path](), dict[str, Array]()
        self.failure: str | None = None

    def add(self, model: nn.Layer) -> None:
        if self.failure:
            return
        flat, prefix = _FlatInputs(model, self._example), self._folder / str(len(self._prefixes))
        with self._noting_failure():
            specs = map(static.InputSpec.from_tensor, flat.tensors(), flat.names)
            export(flat, prefix, [list(specs)])
            self._inputs = {name: each.numpy() for name, each in zip(flat.names, flat.tensors())}
            self._prefixes.append(prefix)

    def times(self) -> list[ServedTimes]:
        """Return each model's times, or none at all after a failure."""
        if self._prefixes and not self.failure:
            with self._noting_failure():
                return served_times(self._prefixes, self._inputs)
        return []

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, subprocess.SubprocessError) as error:
            cause = str(error).strip().splitlines()[-1].strip()
            self.failure = f"not timed in the predictor: {cause}"


def advice(seconds: ServedTimes, dense: float) -> Acceleration:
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
