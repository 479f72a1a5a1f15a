"""Reading the weights of an ONNX model, by translating its operators to Paddle's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ..._paddle.operators import Operator, Value
from ..._utils.arrays import Array, dtype_of, float8
from ..._utils.extras import imported
from ...graph.graph import Graph
from ..onnx_models import attributes_of, fold_constants, graphs_in
from .programs import stored_weights
from .stored import StoredWeight

_PRODUCT, _CONVOLUTION = ("matmul", "x", "y"), ("conv2d", "input", "filter")
_KINDS = {
    **dict.fromkeys(["MatMul", "Gemm", "MatMulInteger"], _PRODUCT),
    **dict.fromkeys(["FusedMatMul", "FusedGemm", "Attention", "QAttention"], _PRODUCT),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat"], _PRODUCT),
    **dict.fromkeys(["Conv", "ConvInteger", "FusedConv"], _CONVOLUTION),
    **dict.fromkeys(["Cast", "Identity", "Unsqueeze"], ("assign", "x")),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], ("assign", "x")),
    **dict.fromkeys(["QLinearMatMul", "QGemm"], ("matmul", "x", "scale", "zero", "y")),
    "QLinearConv": ("conv2d", "input", "scale", "zero", "filter"),
    "ConvTranspose": ("conv2d_transpose", "input", "filter"),
    "Gather": ("embedding", "weight"),
    "Mul": ("multiply", "x", "y"),
    "Transpose": ("transpose", "x"),
}
# For each quantised operator, the positions of its weight inputs and of their zero points.
_ZERO_POINTS = {
    "DequantizeLinear": {0: 2},
    **{kind: {0: 2, 1: 3} for kind in ("MatMulInteger", "ConvInteger")},
    **{kind: {0: 2, 3: 5} for kind in ("QLinearMatMul", "QLinearConv", "QGemm")},
    "DynamicQuantizeMatMul": {1: 3},
    "MatMulIntegerToFloat": {1: 5},
    "QAttention": {1: 7},
}


def read_onnx(path: Path) -> list[StoredWeight]:
    """Return the weights of an ONNX file. Raises ValueError if the file is not a valid model."""
    onnx = imported("onnx", "onnx")
    try:
        # `onnx.load` refuses external data that lies outside the model's folder.
        model = onnx.load(str(path))
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f'"{path}" is truncated, or is not an ONNX model: {error}') from None
    if not model.graph.node:
        raise ValueError(f'"{path}" is truncated, or is not an ONNX model: it has no operators')
    fold_constants(model.graph)
    graphs = list(graphs_in(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    operators = list(map(_to_operator, nodes))
    return stored_weights(Graph(operators, tensors=_Weights(graphs, nodes)))


class _Weights(Mapping[str, Array]):
    """A model's stored matrices and kernels, each converted to an array only when it is read.

    A quantised tensor is shifted by its zero point, so that its zeros are those of the weight.
    """

    def __init__(self, graphs: list[Any], nodes: list[Any]) -> None:
        self._stored = {t.name: t for graph in graphs for t in graph.initializer}
        self._stored |= {t.values.name: t for graph in graphs for t in graph.sparse_initializer}
        self._zero_points: dict[str, tuple[str, Any]] = {}
        for node in nodes:
            if node.op_type == "Constant" and node.attribute[0].name == "sparse_value":
                self._stored[node.output[0]] = node.attribute[0].sparse_tensor
            for weight, zero_point in _ZERO_POINTS.get(node.op_type, {}).items():
                if zero_point < len(node.input) and node.input[zero_point] in self._stored:
                    self._zero_points[node.input[weight]] = node.input[zero_point], node

    def __iter__(self) -> Iterator[str]:
        return (name for name, tensor in self._stored.items() if len(tensor.dims) > 1)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Array:
        array = _to_array(self._stored[name])
        if name not in self._zero_points or "float" in dtype_of(array):
            return array
        zero_name, node = self._zero_points[name]
        zero = _spread_zero_point(_to_array(self._stored[zero_name]), array.shape, node)
        return (array.astype(np.int16) - zero.astype(np.int16)).astype(array.dtype)


def _spread_zero_point(zero: Array, shape: tuple[int, ...], node: Any) -> Array:
    """Return a per-tensor, per-channel or per-block zero point that broadcasts to `shape`."""
    if zero.size == 1:
        return zero.reshape(())
    given = attributes_of(node)
    is_by_row = "Conv" in node.op_type or given.get("transB")
    axis = given.get("axis", 1) if node.op_type == "DequantizeLinear" else 0 if is_by_row else -1
    if block := given.get("block_size"):
        return zero.take(np.arange(shape[axis]) // block, axis)
    return np.moveaxis(zero.reshape(-1, *[1] * (len(shape) - 1)), 0, axis)


def _to_array(tensor: Any) -> Array:
    """Convert a dense or sparse ONNX tensor to an array. Rejects an oversized shape."""
    if hasattr(tensor, "indices"):
        values, indices = _to_array(tensor.values), _to_array(tensor.indices)
        array = np.zeros(tuple(tensor.dims), values.dtype)
        # The indices are either flat, or one row of coordinates for each value.
        (array.reshape(-1) if indices.ndim == 1 else array)[tuple(np.atleast_2d(indices.T))] = (
            values
        )
        return array
    if prod(tensor.dims) > 4 * tensor.ByteSize():
        raise ValueError(f'"{tensor.name}" claims shape {list(tensor.dims)}, beyond its data')
    array = imported("onnx", "onnx").numpy_helper.to_array(tensor)
    kind = tensor.DataType.Name(tensor.data_type).lower()
    if kind == "bfloat16" and array.itemsize == 2:
        return array.view(np.uint16)
    if kind.startswith("float8") and array.itemsize == 1:
        return array.view(float8(kind.removeprefix("float8")))
    if kind.endswith("int4"):  # unpacked, under a dtype that depends on the version of `onnx`
        return array.astype(np.int8)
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
