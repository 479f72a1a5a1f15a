"""Reading the files of a saved program, in either IR, as plain data.

Paddle's own loaders unpickle a file, need every custom operator, and read only one IR.
"""

from __future__ import annotations

import json
import os
import re
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import get_flags

from .operators import Operator, Value, from_old_ir, from_pir
from .private import PrivateModule

proto = PrivateModule("paddle.base.proto.framework_pb2", "reading saved programs")

PIR, OLD_IR, PARAMS, INFO = ".json", ".pdmodel", ".pdiparams", ".pdiparams.info"
# Before Paddle 2, the files had any names, so they are known by their first bytes.
_PROGRAM_START = re.compile(rb'\n[\x80-\xff]{0,4}[\0-\x7f]\x08\0\x10|\{\s*"base_code"')
_TENSOR_START = re.compile(rb"\0{16}.\0{3}\x08", re.DOTALL)
_OLD_DEFAULT_NAME = "__model__"
# NumPy dtypes by Paddle's dtype number. bfloat16 and the two float8 types are read as raw bits.
_DTYPES: dict[int, Any] = {
    0: "?",
    1: "<i2",
    2: "<i4",
    3: "<i8",
    4: "<f2",
    5: "<f4",
    6: "<f8",
    20: "u1",
    21: "i1",
}
_DTYPES |= {22: "<u2", 23: "<c8", 24: "<c16"}
_DTYPES |= {
    n: np.dtype("u1", metadata={"name": f"float8_{kind}"})
    for n, kind in ((32, "e4m3fn"), (33, "e5m2"))
}
_DENSE_TENSOR = 7
_LARGEST_UNMAPPED = 2**22  # bytes
# The field that holds an old-IR attribute, by the number of its type.
_ATTRIBUTE_FIELDS = {0: "i", 1: "f", 2: "s", 3: "ints", 4: "floats", 5: "strings", 6: "b"}
_ATTRIBUTE_FIELDS |= {7: "bools", 9: "l", 11: "longs", 12: "float64s", 15: "float64"}
# PIR's inputs have no names. These are the old IR's names, for operators that may read a weight.
_SLOTS = {
    "addmm": ("input", "x", "y"),
    "fc": ("input", "weight"),
    "linear_v2": ("input", "weight"),
    "sparse_layers_product": ("x", "packed"),
    "sparse_layers_layer": ("x", "operands"),
}


@dataclass(frozen=True)
class Program:
    """A saved program: its operators in execution order, and its stored tensors by value key.

    Attributes:
        files: Where the tensors were read from: one file for all, or one for each.
    """

    operators: list[Operator]
    tensors: Mapping[str, NDArray[Any]]
    files: tuple[Path, ...] = ()

    def output_names(self) -> list[str]:
        """Return the names under which a predictor gives the outputs, in their order."""
        fetches = (operator for operator in self.operators if operator.kind == "fetch")
        ordered = sorted(fetches, key=lambda operator: operator.attributes["col"])
        return [str(op.attributes.get("name") or op.operands()[0].key) for op in ordered]


def prefix_of(path: Path) -> Path:
    """Return `path` without its Paddle suffix: the prefix that a saved program's files share."""
    ending = next((end for end in (PIR, OLD_IR, PARAMS, INFO) if path.name.endswith(end)), "")
    return path.with_name(path.name.removesuffix(ending) or path.name)


def with_suffix(prefix: Path, suffix: str) -> Path:
    """Return `prefix` with `suffix` appended to the file name."""
    # Not `Path.with_suffix`, which would cut "net.v2" short.
    return prefix.with_name(prefix.name + suffix)


def program_file(prefix: Path) -> Path:
    """Return the `.json` or `.pdmodel` file for `prefix`.

    If both exist, return the newer file, because the saved weights belong to that one.
    """
    found = [path for end in (PIR, OLD_IR) if (path := with_suffix(prefix, end)).is_file()]
    if not found:
        raise FileNotFoundError(f'found neither "{prefix}{PIR}" nor "{prefix}{OLD_IR}"')
    return max(found, key=lambda path: path.stat().st_mtime)


def first_bytes(path: Path) -> bytes:
    """Return enough of a file's start to tell its format; nothing if it is no readable file."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(512)


def is_program(path: Path) -> bool:
    """Whether `path` is the file of a program, by its name or its first bytes."""
    has_weights = path.suffix == PIR and os.path.isfile(path.with_suffix(PARAMS))
    is_named = has_weights or path.suffix == OLD_IR or path.name == _OLD_DEFAULT_NAME
    return os.path.isfile(path) and (is_named or bool(_PROGRAM_START.match(first_bytes(path))))


def holds_tensors(path: Path) -> bool:
    """Whether `path` is a file with the weights of a program, or with one of them."""
    return bool(_TENSOR_START.match(first_bytes(path)))


def programs_in(folder: Path) -> list[Path]:
    """Return one file for each program in a folder, whatever its formats and the links to it."""
    found: dict[str, Path] = {}
    # Archives from macOS hold a "._" file beside each real one.
    for file in sorted(filter(is_program, folder.glob("[!.]*")), key=lambda f: (f.is_symlink(), f)):
        chosen = program_file(prefix_of(file)) if file.suffix in (PIR, OLD_IR) else file
        found.setdefault(os.path.realpath(chosen), chosen)
    return sorted(found.values())


def weights_file(program: Path) -> Path | None:
    """Return the one file with all of a program's weights, or None if there is no such file."""
    prefix = prefix_of(program)
    if (usual := with_suffix(prefix, PARAMS)).is_file():
        return usual
    if holds_tensors(paired := prefix.with_name(prefix.name.replace("model", "params"))):
        return paired
    if len(programs_in(program.parent)) > 1:
        return None
    candidates = list(filter(holds_tensors, program.parent.glob("[!.]*")))
    return candidates[0] if len(candidates) == 1 else None


def records_keys() -> bool:
    """Whether `jit.save` writes the state dict's keys beside a program, as in the old IR."""
    return not get_flags("FLAGS_enable_pir_api")["FLAGS_enable_pir_api"]


def read(path: Path) -> Program:
    """Read a saved program, and its weights from the files beside it.

    Raises:
        FileNotFoundError: If the weights are missing.
        ValueError: If a file is in another format, truncated or damaged, or the two do not match.
    """
    data = path.read_bytes()
    try:
        operators, shapes = _read_pir(data) if path.suffix == PIR else _read_old_ir(data)
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f'"{path}" is truncated, or is not a Paddle program: {error!r}') from None
    if not shapes:
        return Program(operators, {})
    files = _files_with(path, shapes)
    arrays = [array for file in files for array, _ in tensors_in(file)]
    # The weights file stores no names. Its tensors are in the sorted order of their names.
    tensors = dict(zip(sorted(shapes), arrays))
    if len(arrays) != len(shapes) or any(
        min(shape, default=0) >= 0 and prod(shape) != tensors[name].size
        for name, shape in shapes.items()
    ):
        where = f'"{files[0]}"' if len(files) == 1 else f'a file beside "{path}"'
        raise ValueError(f"{where} is truncated, or holds the weights of another program")
    return Program(operators, tensors, files)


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


def _files_with(program: Path, names: Collection[str]) -> tuple[Path, ...]:
    """Return the file with all these tensors, or else each one's own, in the order of the names."""
    own = {name: program.parent / name for name in sorted(names)}
    is_inside = all(
        program.parent in f.parents and ".." not in Path(n).parts for n, f in own.items()
    )
    missing = [name for name, file in own.items() if not (is_inside and os.path.isfile(file))]
    combined = weights_file(program)
    if combined and combined not in own.values():
        return (combined,)
    if not missing:
        return tuple(own.values())
    if len(missing) < len(own):
        raise FileNotFoundError(
            f'"{program}" has a file for each weight, but "{missing[0]}" is missing'
        )
    prefix = prefix_of(program)
    expected = f"{prefix.name}{PARAMS}" if prefix != program else "__params__ or params"
    remedy = f"put {expected} beside it"
    if with_suffix(prefix, ".pdparams").is_file():
        remedy += (
            ". The .pdparams file is a state dict for training; export the model for inference"
        )
    raise FileNotFoundError(f'the weights of "{program}" are missing; {remedy}')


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


def _read_pir(data: bytes) -> tuple[list[Operator], dict[str, list[int]]]:
    """Parse a PIR `.json` program into its operators and its stored tensors' shapes by name."""
    names: dict[int, str] = {}
    operators, shapes = [], {}
    for op in pir_operators(json.loads(data)["program"]):
        kind = op["#"].partition(".")[2]
        if op["#"] == "p":
            name, result = str(op["A"][3]), op["O"]
        else:
            attributes = {item["N"]: _pir_value(item["AT"]) for item in op["A"]}
            extra = {item["N"]: _pir_value(item["AT"]) for item in op.get("OA", ())}
            result = op["O"][0] if op["O"] else {"%": None}
            if kind != "data" or extra.get("persistable") != [True]:
                default_slots = ("input", "filter") if "conv" in kind else ("x", "y")
                slots = _SLOTS.get(kind.rstrip("_"), default_slots)
                keys = (names.get(value["%"], value["%"]) for value in op["I"])
                inputs = {slot: [Value(key)] for slot, key in zip(slots, keys)}
                operators.append(from_pir(kind, inputs, [Value(result["%"])], attributes))
                continue
            name = str(attributes["name"])
        names[result["%"]] = name
        # Non-persistable tensors, such as a recurrent layer's dropout state, are not saved.
        if "__non_persistable" not in name:
            shapes[name] = [int(size) for size in result["TT"]["D"][1]]
    return operators, shapes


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


def _read_old_ir(data: bytes) -> tuple[list[Operator], dict[str, list[int]]]:
    """Parse an old-IR `.pdmodel` program into its operators and its stored tensors' shapes."""
    blocks = proto.ProgramDesc.FromString(data).blocks
    if not blocks or not blocks[0].ops:
        raise ValueError("it has no operators")
    operators = [old_ir_operator(op, Value) for block in blocks for op in block.ops]
    shapes = {
        variable.name: list(tensor_type(variable).dims)
        for block in blocks
        for variable in block.vars
        if variable.persistable and is_tensor(variable)
    }
    return operators, shapes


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


def is_tensor(variable: Any) -> bool:
    """Whether an old-IR variable's message is that of a plain tensor."""
    return variable.type.type == _DENSE_TENSOR


def tensor_type(variable: Any) -> Any:
    """Return the message with an old-IR variable's `dims` and `data_type`."""
    # The field is `lod_tensor` up to 2.6, and `dense_tensor` since.
    return getattr(variable.type, variable.type.DESCRIPTOR.fields_by_number[3].name).tensor


def dtype_name(variable: Any) -> str:
    """Return Paddle's name for the dtype of an old-IR variable."""
    name = np.dtype(_DTYPES[tensor_type(variable).data_type]).name
    return "bfloat16" if name == "uint16" else name
