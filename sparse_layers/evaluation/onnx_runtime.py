"""Running an ONNX model in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from .._utils.arrays import Array
from .._utils.extras import imported
from ..graph.graph import Input
from .predictors import Served, serving_threads

_DTYPES = {"float": "float32", "double": "float64"}


class OnnxSession(Served):
    """An ONNX file in ONNX Runtime, on the CPU.

    Raises:
        ValueError: If ONNX Runtime cannot open the file.
    """

    def __init__(self, file: Path) -> None:
        size, inputs = file.stat().st_size, []
        for each in _open(file).get_inputs():
            kind = each.type.removeprefix("tensor(").removesuffix(")")
            shape = tuple(n if isinstance(n, int) else -1 for n in each.shape)
            inputs.append(Input(each.name, shape, _DTYPES.get(kind, kind)))
        super().__init__(file, inputs, size)

    def outputs_for(self, feed: Mapping[str, Array]) -> list[Array]:
        return list(self._opened.run(None, feed))

    @cached_property
    def _opened(self) -> Any:
        return _open(self.program)


def _open(file: Path) -> Any:
    runtime = imported("onnxruntime", "onnx")
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = serving_threads(), 4
    # Or its idle threads would take cores from whichever model is timed next.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return runtime.InferenceSession(str(file), settings, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise ValueError(f'ONNX Runtime cannot open "{file}": {error}') from error
