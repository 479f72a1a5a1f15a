"""Converting a saved program to an ONNX model whose weights are initializers."""

from __future__ import annotations

import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._paddle import editing, saved
from .._utils.extras import imported, require
from ..graph.files import program_file, with_suffix

_OPSET = 17  # the first with LayerNormalization; TensorRT reads it from 8.6 on
# paddle2onnx runs in a subprocess, because it aborts on some programs. Its optimiser is off,
# because the optimiser runs `pip install` without asking.
_CONVERT = f"""
import inspect, sys, paddle2onnx
options = inspect.signature(paddle2onnx.export).parameters
quiet = {{name: None for name in ["optimize_tool"] if name in options}}
paddle2onnx.export(*sys.argv[1:], opset_version={_OPSET}, verbose=True, **quiet)
"""


def check_installed() -> None:
    """Raise ModuleNotFoundError unless onnx and paddle2onnx are installed."""
    require("onnx", "onnx")
    require("paddle2onnx", "onnx")


def convert(prefix: Path) -> Path:
    """Convert the saved program at `prefix` to an ONNX file beside it, and return that path."""
    onnx, result = imported("onnx", "onnx"), with_suffix(prefix, ".onnx")
    sources = program_file(prefix), with_suffix(prefix, saved.PARAMS)
    if sources[1].exists() and sources[1].stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError("one ONNX file holds at most 2 GB; export a saved program instead")
    operators = saved.read_operators(sources[0])
    for operator in operators:
        order = operator.attributes.get("data_format")
        if operator.kind == "batch_norm" and order in ("NHWC", "NDHWC"):
            raise ValueError(
                "paddle2onnx would convert a channels-last BatchNorm wrongly; use channels first"
            )
    editing.narrow_floats(sources[0], for_onnx_only=True)
    done = subprocess.run(
        [sys.executable, "-c", _CONVERT, *(path.name for path in (*sources, result))],
        cwd=prefix.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode or not result.exists() or not result.stat().st_size:
        log = done.stdout.partition("C++ Traceback")[0].rstrip("-\n")
        # paddle2onnx prints the whole program, and some versions omit the operator that failed.
        log = "\n".join(line for line in log.splitlines() if not line.lstrip().startswith("(%"))
        kinds = ", ".join(sorted({operator.kind for operator in operators}))
        raise RuntimeError(
            f"paddle2onnx could not convert the model, whose operators are {kinds}:\n{log[-2000:]}"
        )
    # paddle2onnx does not notice a full disk. The operator sets are the last field that it writes.
    try:
        model = onnx.load(str(result))
    except imported("google.protobuf.message", "onnx").DecodeError:
        model = None
    if model is None or not model.opset_import:
        raise OSError("the ONNX model was not written whole; is the disk full?")
    fold_constants(model.graph)
    onnx.checker.check_model(model)
    onnx.save(model, str(result))
    return result


def graphs_in(graph: Any) -> Iterator[Any]:
    """Yield an ONNX graph, and all the branches and loop bodies nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def fold_constants(top: Any) -> None:
    """Turn a graph's Constant nodes into initializers, and fold their copies and reshapes."""
    graphs = list(graphs_in(top))
    outputs = {value.name for graph in graphs for value in graph.output}
    readers = Counter(name for graph in graphs for node in graph.node for name in node.input)
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    renamed: dict[str, str] = {}

    def try_fold(graph: Any, node: Any) -> bool:
        """Fold `node` into an initializer if possible, and return whether it can be deleted."""
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensor = tensors[node.output[0]] = graph.initializer.add()
            tensor.CopyFrom(node.attribute[0].t)
            tensor.name = node.output[0]
            return True
        if not node.input or not all(name in tensors for name in node.input):
            return False
        source, only_reader = node.input[0], readers[node.input[0]] == 1
        if node.op_type != "Identity" and not (only_reader and _try_reshape(node, tensors)):
            return False
        # The weight keeps its name.
        renamed[node.output[0]] = source
        readers[source] += readers[node.output[0]] - 1
        readers.subtract(node.input[1:])
        return True

    for graph in graphs:
        folded = []
        for index, node in enumerate(graph.node):
            node.input[:] = [renamed.get(name, name) for name in node.input]
            if outputs.isdisjoint(node.output) and try_fold(graph, node):
                folded.append(index)
        for index in reversed(folded):
            del graph.node[index]
    for graph in graphs:
        needed = outputs | {value.name for value in graph.input}
        for index, tensor in reversed(list(enumerate(graph.initializer))):
            if readers[tensor.name] <= 0 and tensor.name not in needed:
                del graph.initializer[index]


def attributes_of(node: Any) -> dict[str, Any]:
    """Return an ONNX node's attributes as a dict."""
    value_of = imported("onnx", "onnx").helper.get_attribute_value
    return {attribute.name: value_of(attribute) for attribute in node.attribute}


def _try_reshape(node: Any, tensors: dict[str, Any]) -> bool:
    """Apply a transpose, squeeze, unsqueeze or add-zero node to its constant input, in place.

    Returns False, and changes nothing, for any other node.
    """
    kind, attributes = node.op_type, attributes_of(node)
    if kind not in ("Transpose", "Squeeze", "Unsqueeze", "Add"):
        return False
    convert, tensor = imported("onnx", "onnx").numpy_helper, tensors[node.input[0]]
    array, *others = (convert.to_array(tensors[name]) for name in node.input)
    if kind == "Add":
        # paddle2onnx copies a tensor by adding a zero.
        return bool(others[0].size == 1 and others[0].ndim <= array.ndim and not others[0].any())
    if kind == "Transpose":
        array = array.transpose(attributes.get("perm"))
    else:
        axes = tuple(others[0].reshape(-1).tolist() if others else attributes.get("axes", ()))
        array = np.expand_dims(array, axes) if kind == "Unsqueeze" else array.squeeze(axes or None)
    tensor.CopyFrom(convert.from_array(array, tensor.name))
    return True
