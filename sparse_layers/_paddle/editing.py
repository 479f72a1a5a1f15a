"""Changing the files of a saved program, in either IR, without Paddle's own loaders."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from . import saved

# Version 4 of PIR's format, from Paddle 3.3, has these attributes in float64 instead of float32.
_WIDE_VERSION = 4
_WIDENED = {
    "group_norm": ("epsilon",),
    "leaky_relu": ("negative_slope",),
    "logit": ("eps",),
    "pad3d": ("pad_value",),
    "softplus": ("beta", "threshold"),
    **{
        f"{k}_interp": ("scale",) for k in ("nearest", "linear", "bilinear", "trilinear", "bicubic")
    },
}
# The other operators that changed in that version. They have no form in the version before.
_ONLY_WIDE = {"add_group_norm_silu", "moe_permute", "moe_unpermute", "top_p_sampling"}


def drop_origins(path: Path) -> None:
    """Remove the debug notes on where each operator was made.

    In the old IR, these notes are call stacks that contain local paths.
    """
    if path.suffix == saved.PIR:
        with _editing_pir(path) as (_, operators):
            for op in operators:
                op["A"] = [item for item in op["A"] if item["N"] != "struct_name"]
        return
    with _editing_old_ir(path) as program:
        for attribute in (a for block in program.blocks for op in block.ops for a in op.attrs):
            if attribute.name == "op_callstack":
                del attribute.strings[:]


def narrow_floats(path: Path, *, for_onnx_only: bool) -> None:
    """Store a PIR program in version 3 of its format, if it has attributes that version 4 widened.

    `paddle2onnx` fails on some of those attributes, and silently misreads others. Paddle widens
    them again as it loads the file, with all their digits.

    Args:
        for_onnx_only: Whether to do so even if Paddle could not load the result.
    """
    if path.suffix != saved.PIR:
        return
    with _editing_pir(path) as (header, operators):
        kinds = [op["#"].partition(".")[2] for op in operators]
        is_reversible = header["version"] == _WIDE_VERSION and _ONLY_WIDE.isdisjoint(kinds)
        if not (is_reversible or for_onnx_only):
            return
        for kind, op in zip(kinds, operators):
            for held in (item["AT"] for item in op["A"] if item["N"] in _WIDENED.get(kind, ())):
                for number in held["D"] if held["#"] == "0.a_array" else [held]:
                    number["#"] = "0.a_f32"
                header["version"] = min(header["version"], _WIDE_VERSION - 1)


def rename_outputs(path: Path, names: Sequence[str]) -> None:
    """Give the program's outputs these names, in order. Clients fetch outputs by name."""
    if path.suffix == saved.PIR:
        with _editing_pir(path) as (_, operators):
            for op in (op for op in operators if op["#"].endswith(".fetch")):
                held = {item["N"]: item["AT"] for item in op["A"]}
                held["name"]["D"] = names[held["col"]["D"]]
        return
    with _editing_old_ir(path) as program:
        block = program.blocks[0]
        fetches = [op for op in block.ops if op.type == "fetch"]
        # An input or a stored tensor keeps its name, even if it is an output too.
        fixed = {op.outputs[0].arguments[0] for op in block.ops if op.type == "feed"}
        fixed |= {variable.name for variable in block.vars if variable.persistable}
        for op in fetches:
            new = names[next(attribute.i for attribute in op.attrs if attribute.name == "col")]
            old, taken = op.inputs[0].arguments[0], {variable.name for variable in block.vars}
            if old != new and fixed.isdisjoint((old, new)):
                if new in taken:
                    _rename(
                        block, new, next(n for i in count() if (n := f"{new}_{i}") not in taken)
                    )
                _rename(block, old, new)


def _rename(block: Any, old: str, new: str) -> None:
    """Rename a variable of an old-IR block."""
    variable = next(variable for variable in block.vars if variable.name == old)
    variable.name = new
    for op in block.ops:
        lists = [slot.arguments for slot in (*op.inputs, *op.outputs)]
        for names in (*lists, *(attribute.vars_name for attribute in op.attrs)):
            names[:] = [new if name == old else name for name in names]
        for attribute in (attribute for attribute in op.attrs if attribute.var_name == old):
            attribute.var_name = new


@contextmanager
def _editing_pir(path: Path) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Yield a `.json` file's header and its operators but for parameters, and write them back."""
    document = json.loads(path.read_bytes())
    operators = [op for op in saved.pir_operators(document["program"]) if op["#"] != "p"]
    yield document["base_code"], operators
    path.write_bytes(json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode())


@contextmanager
def _editing_old_ir(path: Path) -> Iterator[Any]:
    """Yield a `.pdmodel` file's message, and write it back."""
    program = saved.proto.ProgramDesc.FromString(path.read_bytes())
    yield program
    path.write_bytes(program.SerializeToString())
