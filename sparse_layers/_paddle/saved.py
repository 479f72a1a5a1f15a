"""Reading the files of a saved program, in either IR, as plain data.

Paddle's own loaders unpickle a file, need every custom operator, and read only one IR.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import get_flags

from .operators import Operator, Value, declaration, from_old_ir, from_pir
from .private import PrivateModule

proto = PrivateModule("paddle.base.proto.framework_pb2", "reading saved programs")

PIR, OLD_IR, PARAMS, INFO = ".json", ".pdmodel", ".pdiparams", ".pdiparams.info"
# NumPy dtypes by Paddle's dtype number. bfloat16 and the two float8 types are read as raw bits.
_DTYPES: dict[int, Any] = dict(enumerate(["?", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8"]))
_DTYPES |= {20: "u1", 21: "i1", 22: "<u2", 23: "<c8", 24: "<c16"}
_DTYPES |= {
    n: np.dtype("u1", metadata={"name": f"float8_{kind}"})
    for n, kind in ((32, "e4m3fn"), (33, "e5m2"))
}
_PIR_DTYPES = {f"{k[0]}{n}": f"{k}{n}" for k in ("float", "int") for n in (8, 16, 32, 64)}
_PIR_DTYPES |= {"bf16": "bfloat16", "ui8": "uint8"}
_DENSE_TENSOR = 7
_LARGEST_UNMAPPED = 2**22  # bytes
# The field that holds an old-IR attribute, by the number of its type.
_ATTRIBUTE_FIELDS = {0: "i", 1: "f", 2: "s", 3: "ints", 4: "floats", 5: "strings", 6: "b"}
_ATTRIBUTE_FIELDS |= {7: "bools", 9: "l", 11: "longs", 12: "float64s", 15: "float64"}


def records_keys() -> bool:
    """Whether `jit.save` writes the state dict's keys beside a program, as in the old IR."""
    return not get_flags("FLAGS_enable_pir_api")["FLAGS_enable_pir_api"]


def read_operators(path: Path) -> list[Operator]:
    """Return all operators in a program's file, with its stored tensors and inputs declared.

    Only those values have shapes. PIR's input slots are named by their positions.

    Raises:
        ValueError: If the file is in another format, truncated or damaged.
    """
    data = path.read_bytes()
    try:
        return list(_read_pir(data) if path.suffix == PIR else _read_old_ir(data))
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f'"{path}" is truncated, or is not a Paddle program: {error!r}') from None


def tensors_in(file: Path) -> list[tuple[NDArray[Any], memoryview]]:
    """Return each tensor in a file of weights: its array, and its bytes with their header."""
    # Mapped, so that the system pages the weights in as they are read. An empty file cannot be,
    # and a map keeps its file open, of which a model with a file for each tensor has too many.
    is_large = file.stat().st_size > _LARGEST_UNMAPPED
    view = np.memmap(file, mode="r").data if is_large else memoryview(file.read_bytes())
    try:
        return list(_read_tensors(view))
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f'"{file}" is truncated or damaged: {error}') from None


def _read_tensors(data: memoryview) -> Iterator[tuple[NDArray[Any], memoryview]]:
    """Yield each tensor in the bytes of a file of weights, and its own bytes, without copying."""
    offset = 0
    while offset < len(data):
        start = offset
        _, levels, _, length = struct.unpack_from("<IQIi", data, offset)
        if levels or length < 0:
            raise ValueError("a tensor's header is malformed")
        offset += 20 + length
        header = proto.VarType.TensorDesc.FromString(bytes(data[offset - length : offset]))
        dtype, size = np.dtype(_DTYPES[header.data_type]), prod(header.dims)
        if not 0 <= size * dtype.itemsize <= len(data) - offset:
            raise ValueError(f"a tensor of shape {list(header.dims)} runs past its end")
        array = np.frombuffer(data, dtype, size, offset).reshape(list(header.dims))
        offset += size * dtype.itemsize
        yield array, data[start:offset]


def _read_pir(data: bytes) -> Iterator[Operator]:
    """Parse a PIR `.json` program."""
    names: dict[int, str] = {}
    for op in pir_operators(json.loads(data)["program"]):
        kind = op["#"].partition(".")[2]
        if op["#"] == "p":
            name, result = str(op["A"][3]), op["O"]
        else:
            attributes = {item["N"]: _pir_value(item["AT"]) for item in op["A"]}
            extra = {item["N"]: _pir_value(item["AT"]) for item in op.get("OA", ())}
            result = op["O"][0] if op["O"] else {"%": None}
            if kind in ("data", "feed") and extra.get("persistable") != [True]:
                element, shape = result["TT"]["D"][:2]
                dtype = element["#"].removeprefix("0.t_")
                value = Value(attributes["name"], tuple(shape))
                yield declaration("feed", value, dtype=_PIR_DTYPES.get(dtype, dtype))
                continue
            if kind != "data":
                keys = (names.get(value["%"], value["%"]) for value in op["I"])
                inputs = {str(position): [Value(key)] for position, key in enumerate(keys)}
                yield from_pir(kind, inputs, [Value(result["%"])], attributes)
                continue
            name = str(attributes["name"])
        names[result["%"]] = name
        # Non-persistable tensors, such as a recurrent layer's dropout state, are not saved.
        if "__non_persistable" not in name:
            yield declaration("parameter", Value(name, tuple(map(int, result["TT"]["D"][1]))))


def pir_operators(parent: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the JSON operators inside a PIR program or operator, including nested operators."""
    for block in (block for region in parent.get("regions", ()) for block in region["blocks"]):
        for op in block["ops"]:
            yield op
            yield from pir_operators(op)


def _pir_value(attribute: dict[str, Any]) -> Any:
    """Convert a PIR attribute from its JSON form to a Python value."""
    value: Any = attribute.get("D")
    return list(map(_pir_value, value)) if attribute["#"] == "0.a_array" else value


def _read_old_ir(data: bytes) -> Iterator[Operator]:
    """Parse an old-IR `.pdmodel` program."""
    blocks = proto.ProgramDesc.FromString(data).blocks
    if not blocks or not blocks[0].ops:
        raise ValueError("it has no operators")
    for variable in filter(is_stored, (variable for block in blocks for variable in block.vars)):
        yield declaration("parameter", Value(variable.name, tuple(tensor_type(variable).dims)))
    variables = {variable.name: variable for variable in blocks[0].vars}
    for op in (old_ir_operator(op, Value) for block in blocks for op in block.ops):
        if op.kind == "feed":
            variable = variables[op.outputs[0].key]
            value = Value(variable.name, tuple(tensor_type(variable).dims))
            op = declaration("feed", value, col=op.attributes["col"], dtype=dtype_name(variable))
        yield op


def old_ir_operator(op: Any, value: Callable[[str], Value]) -> Operator:
    """Convert an old-IR operator's message. `value` gives the `Value` for a variable's name."""
    inputs, outputs = (
        {slot.parameter: list(map(value, slot.arguments)) for slot in slots}
        for slots in (op.inputs, op.outputs)
    )
    attributes = {}
    for attribute in op.attrs:
        if field := _ATTRIBUTE_FIELDS.get(attribute.type):
            held = getattr(attribute, field)
            attributes[attribute.name] = held if isinstance(held, (int, float, str)) else list(held)
        elif names := list(filter(None, [attribute.var_name, *attribute.vars_name])):
            inputs[attribute.name] = list(map(value, names))  # an attribute that is computed
    return from_old_ir(op.type, inputs, outputs, attributes)


def set_attribute(attribute: Any, value: Any) -> None:
    """Write a new value into the message of an old-IR attribute."""
    if isinstance(value, list):
        getattr(attribute, _ATTRIBUTE_FIELDS[attribute.type])[:] = value
    else:
        setattr(attribute, _ATTRIBUTE_FIELDS[attribute.type], value)


def is_stored(variable: Any) -> bool:
    """Whether an old-IR variable's message is that of a stored tensor."""
    return variable.persistable and variable.type.type == _DENSE_TENSOR


def tensor_type(variable: Any) -> Any:
    """Return the message with an old-IR variable's `dims` and `data_type`."""
    # The field is `lod_tensor` up to 2.6, and `dense_tensor` since.
    return getattr(variable.type, variable.type.DESCRIPTOR.fields_by_number[3].name).tensor


def dtype_name(variable: Any) -> str:
    """Return Paddle's name for the dtype of an old-IR variable."""
    name = np.dtype(_DTYPES[tensor_type(variable).data_type]).name
    return "bfloat16" if name == "uint16" else name
