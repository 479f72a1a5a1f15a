"""Reading the weights of an ONNX model, by translating its operators to Paddle's."""

from __future__ import annotations

from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ..._paddle.operators import Operator, Value
from ..._paddle.saved import Program
from ..._utils.arrays import Array
from ..._utils.extras import imported
from ..onnx_models import attributes_of, fold_constants, graphs_in
from .programs import stored_weights
from .stored import StoredWeight

_PRODUCT, _CONVOLUTION = ("matmul", "x", "y"), ("conv2d", "input", "filter")
_KINDS = {
    **dict.fromkeys(["MatMul", "Gemm", "MatMulInteger"], _PRODUCT),
    **dict.fromkeys(["Conv", "ConvInteger"], _CONVOLUTION),
    **dict.fromkeys(["Cast", "Identity", "Unsqueeze"], ("assign", "x")),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], ("assign", "x")),
    "QLinearMatMul": ("matmul", "x", "scale", "zero", "y"),
    "QLinearConv": ("conv2d", "input", "scale", "zero", "filter"),
    "ConvTranspose": ("conv2d_transpose", "input", "filter"),
    "Gather": ("embedding", "weight"),
    "Mul": ("multiply", "x", "y"),
    "Transpose": ("transpose", "x"),
}


def read_onnx(path: Path) -> list[StoredWeight]:
    """Return the weights of an ONNX file. Raises ValueError if the file is not a valid model."""
    onnx = imported("onnx", "onnx")
    try:
        # `onnx.load` refuses external data that lies outside the model's folder.
        model = onnx.load(str(path))
    except Exception as error:
        raise ValueError(f'"{path}" is truncated, or is not an ONNX model: {error}') from None
    if not model.graph.node:
        raise ValueError(f'"{path}" is truncated, or is not an ONNX model: it has no operators')
    fold_constants(model.graph)
    graphs = list(graphs_in(model.graph))
    tensors = {
        t.name: _to_array(t) for graph in graphs for t in graph.initializer if len(t.dims) > 1
    }
    operators = [_to_operator(node) for graph in graphs for node in graph.node]
    return stored_weights(Program(operators, tensors), {})


def _to_array(tensor: Any) -> Array:
    """Convert an ONNX tensor to an array, with bfloat16 as `uint16`. Rejects an oversized shape."""
    if prod(tensor.dims) > 4 * tensor.ByteSize():
        raise ValueError(f'"{tensor.name}" claims shape {list(tensor.dims)}, beyond its data')
    array = imported("onnx", "onnx").numpy_helper.to_array(tensor)
    if tensor.data_type == tensor.BFLOAT16 and array.itemsize == 2:
        return array.view(np.uint16)
    return array


def _to_operator(node: Any) -> Operator:
    """Translate an ONNX node to an `Operator` with Paddle's kind, slot and attribute names."""
    kind, *slots = _KINDS.get(node.op_type, (node.op_type,))
    onnx_attributes = attributes_of(node) if slots else {}
    attributes = {
        "transpose_x": onnx_attributes.get("transA"),
        "transpose_y": onnx_attributes.get("transB"),
    }
    attributes["groups"] = onnx_attributes.get("group", 1)
    if kind == "transpose":
        attributes["perm"] = onnx_attributes.get("perm", [1, 0])
    inputs = {slot: [Value(name)] for slot, name in zip(slots, node.input)}
    return Operator(kind, inputs, list(map(Value, node.output)), attributes)
