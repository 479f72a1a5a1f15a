"""From a saved program to an ONNX model whose operators read their weights as initializers."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from .._paddle import saved
from ..extras import imported, require
from .onnx_graphs import fold_constants

_OPSET = 17  # the first with LayerNormalization; TensorRT reads it from 8.6 on
# In a process of its own, since it aborts on some programs. Its optimiser is off, since that runs
# `pip install` behind the user's back.
_CONVERT = f"""
import inspect, sys, paddle2onnx
options = inspect.signature(paddle2onnx.export).parameters
quiet = {{name: None for name in ["optimize_tool"] if name in options}}
paddle2onnx.export(*sys.argv[1:], opset_version={_OPSET}, verbose=True, **quiet)
"""


def check_installed() -> None:
    require("onnx", "onnx")
    require("paddle2onnx", "onnx")


def convert(prefix: Path) -> Path:
    """Write the ONNX model beside the program, and return its path."""
    onnx, result = imported("onnx", "onnx"), saved.with_suffix(prefix, ".onnx")
    sources = saved.program_file(prefix), saved.with_suffix(prefix, saved.PARAMS)
    if sources[1].exists() and sources[1].stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError("one ONNX file holds at most 2 GB; export a saved program instead")
    operators = saved.read(sources[0]).operators
    for operator in operators:
        order = operator.attributes.get("data_format")
        if operator.kind == "batch_norm" and order in ("NHWC", "NDHWC"):
            raise ValueError(
                "paddle2onnx would convert a channels-last BatchNorm wrongly; use channels first"
            )
    done = subprocess.run(
        [sys.executable, "-c", _CONVERT, *(path.name for path in (*sources, result))],
        cwd=prefix.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode or not result.exists() or not result.stat().st_size:
        said = done.stdout.partition("C++ Traceback")[0].rstrip("-\n")
        # It lists the whole program, and some versions then omit the operator that is at fault.
        said = "\n".join(line for line in said.splitlines() if not line.lstrip().startswith("(%"))
        kinds = ", ".join(sorted({operator.kind for operator in operators}))
        raise RuntimeError(
            f"paddle2onnx could not convert the model, whose operators are {kinds}:\n{said[-2000:]}"
        )
    model = onnx.load(str(result))
    fold_constants(model.graph)
    onnx.checker.check_model(model)
    onnx.save(model, str(result))
    return result
