"""Replacing the operators of the program that is being traced, in either IR."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import paddle
from paddle import static

from . import custom, programs
from .operators import Operator, Value, framework, pir
from .private import PrivateModule

jit = PrivateModule("paddle.jit.api", "fusing a program as it is saved")


def before_each_save(hook: Callable[[Any, Any, MutableMapping[str, Any]], None]) -> None:
    """Have `paddle.jit.save` first call `hook(layer, input_spec, keywords)`. Repeats do nothing."""
    jit._register_save_pre_hook(hook)


class _NoObstacleToHooks(list[Any]):
    """An `output_spec` that passes `paddle.jit.save`'s test for one beside a hook."""

    def __bool__(self) -> bool:
        return False


def allow_hook(keywords: MutableMapping[str, Any]) -> None:
    """Let a save with these keywords trace a post-hook that keeps the outputs' names and order."""
    if isinstance(keywords.get("output_spec"), list):
        keywords["output_spec"] = _NoObstacleToHooks(keywords["output_spec"])


def program_inputs() -> list[Any]:
    """Return the inputs of the program that is being traced."""
    block = static.default_main_program().global_block()
    if not framework.in_pir_mode():
        return [variable for variable in block.vars.values() if variable.is_data]
    fed = (op.result(0) for op in block.ops if op.name() == "pd_op.data")
    return [value for value in fed if not value.persistable]


def replace(
    old: Operator, kind: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any]
) -> Any:
    """Replace `old` by the custom operator `kind`, and return the value that holds its output.

    Unused operators stay until Paddle removes them, since Python code may still hold their values.
    """
    block, result = programs.open_block(static.default_main_program()), old.outputs[0].live
    if not framework.in_pir_mode():
        copied = partial(_copy_if_norm_statistic, block=block)
        given = {
            slot: paddle.utils.map_structure(copied, v)
            for slot, v in inputs.items()
            if v is not None
        }
        index = block.ops.index(old.live)
        block._remove_op(index)
        outputs = {"Out": result}
        block._insert_op(index, type=kind, inputs=given, outputs=outputs, attrs=dict(attributes))
        result.desc.set_shape(list(old.outputs[0].shape))
        return result
    with inserting_before(old.live):
        output = custom.run(kind, inputs, attributes)
    output.set_shape(result.shape)
    result.replace_all_uses_with(output)
    return output


def concatenated(values: Sequence[Value], reader: Operator) -> Any:
    """Return a new vector for `reader`, with all these float32 values and then one zero.

    If the values are stored ones, a predictor computes it once, as it loads the program.
    """
    if framework.in_pir_mode():
        with inserting_before(reader.live):
            flat = [v.live if len(v.shape) == 1 else v.live.reshape([-1]) for v in values]
            return paddle.concat([*flat, paddle.zeros([1], "float32")])
    block, like = reader.live.block, reader.outputs[0].live

    def insert(kind: str, inputs: Mapping[str, Any], size: int, **attributes: Any) -> Any:
        output, index = _like(block, like, [size]), block.ops.index(reader.live)
        block._insert_op(index, type=kind, inputs=inputs, outputs={"Out": output}, attrs=attributes)
        return output

    flat = [insert("reshape", {"X": v.live}, prod(v.shape), shape=[-1]) for v in values]
    flat.append(insert("fill_constant", {}, 1, shape=[1], value=0.0, dtype=like.dtype))
    return insert("concat", {"X": flat}, sum(part.shape[0] for part in flat), axis=0)


def interpose(value: Any, kind: str) -> Any:
    """Have every reader of a program's input read the custom operator `kind` of it instead.

    Returns the value to output in that input's place.
    """
    program = static.default_main_program()
    if framework.in_pir_mode():
        with _inserting_after(value.get_defining_op()):
            output = custom.run(kind, {"X": value}, {})
        _redirect(value, output)
        return output
    block = program.global_block()
    output = _like(block, value, value.shape)
    for op in (op for each in program.blocks for op in each.ops):
        op._rename_input(value.name, output.name)
        op._rename_output(value.name, output.name)
    block._insert_op(0, type=kind, inputs={"X": value}, outputs={"Out": output})
    return value  # whose name an `output_spec` may give


def run_in_float64(op: Operator, x: Value) -> Any:
    """Give `op` its input `x` in float64, and return its main output, which is float32 again."""
    live, result = op.live, op.outputs[0].live
    if not framework.in_pir_mode():
        block, index = live.block, live.block.ops.index(live)
        wide, output = (_like(block, v, v.shape, "float64") for v in (x.live, result))
        live._rename_input(x.live.name, wide.name)
        live._rename_output(result.name, output.name)
        for place, source, target in ((index + 1, output, result), (index, x.live, wide)):
            types = {"in_dtype": source.dtype, "out_dtype": target.dtype}
            slots = {"inputs": {"X": source}, "outputs": {"Out": target}}
            block._insert_op(place, type="cast", attrs=types, **slots)
        return result
    with inserting_before(live):
        wide, shape = live.operand_source(0).astype("float64"), result.shape
    live.operand(0).set_source(wide)
    result.set_type(wide.type())
    result.set_shape(shape)
    with _inserting_after(live):
        output = result.astype("float32")
    _redirect(result, output)
    return output


def run_transposed(op: Operator, x: Value, order: Sequence[int], data_format: str) -> Any:
    """Give `op` its input `x` in this order of axes, and turn its main output back.

    Returns the value that now holds that output.
    """
    live, result = op.live, op.outputs[0].live
    back = sorted(range(len(order)), key=order.__getitem__)
    turned_shape = [result.shape[axis] for axis in order]
    if not framework.in_pir_mode():
        block, index = live.block, live.block.ops.index(live)
        turned = _like(block, x.live, [x.shape[axis] for axis in order])
        output = _like(block, result, turned_shape)
        live._rename_input(x.live.name, turned.name)
        live._rename_output(result.name, output.name)
        live._set_attr(
            "data_layout" if live.has_attr("data_layout") else "data_format", data_format
        )
        _insert_transpose(block, index + 1, output, result, back)
        _insert_transpose(block, index, x.live, turned, order)
        return result
    with inserting_before(live):
        live.operand(0).set_source(paddle.transpose(live.operand_source(0), order))
    live.set_str_attr("data_format", data_format)
    result.set_shape(turned_shape)
    with _inserting_after(live):
        output = paddle.transpose(result, back)
    _redirect(result, output)
    return output


def as_output(value: Any) -> Any:
    """Return `value`, or an alias of it if a custom operator of PIR writes it.

    Where that operator is not loaded, `paddle.jit.load` crashes on such an output, and else raises.
    """
    return value.detach() if is_custom(value) else value


def is_custom(value: Any) -> bool:
    """Whether a custom operator of PIR writes `value`."""
    writer = value.get_defining_op() if framework.in_pir_mode() else None
    return writer is not None and writer.name().startswith("custom_op.")


@contextmanager
def inserting_before(op: Any) -> Iterator[None]:
    """Inside the block, new operators go before this one of PIR."""
    block = programs.open_block(static.default_main_program())
    pir.set_insertion_point(op)
    try:
        yield
    finally:
        pir.set_insertion_point_to_block_end(block)


@contextmanager
def _inserting_after(op: Any) -> Iterator[None]:
    with inserting_before(op):
        pir.set_insertion_point_after(op)
        yield


def _redirect(old: Any, new: Any) -> None:
    """Have the readers of the PIR value `old` read `new`, which is computed from `old`."""
    old.replace_all_uses_with(new)
    new.get_defining_op().operand(0).set_source(old)


def _like(block: Any, variable: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
    """Return a new old-IR variable of this shape, that is otherwise like `variable`."""
    name = paddle.utils.unique_name.generate(f"{variable.name}_sparse_layers")
    return block.create_var(
        name=name, dtype=dtype or variable.dtype, shape=shape, stop_gradient=variable.stop_gradient
    )


def _insert_transpose(block: Any, index: int, x: Any, output: Any, order: Sequence[int]) -> None:
    outputs = {"Out": output, "XShape": _like(block, x, [0, *x.shape])}
    attributes = {"axis": list(order)}
    block._insert_op(index, type="transpose2", inputs={"X": x}, outputs=outputs, attrs=attributes)


def _copy_if_norm_statistic(value: Any, block: Any) -> Any:
    """Return `value`, or a copy made at the start of the block if it is a batch norm statistic.

    A frozen batch norm lists its statistics as outputs. Reading them after the norm would stop
    Paddle from removing the norm as unused.
    """
    norms = (op for op in block.ops if op.type == "batch_norm")
    if not (value.persistable and any(value.name in op.output_arg_names for op in norms)):
        return value
    copied = block.create_var(dtype=value.dtype, shape=value.shape)
    block._insert_op(0, type="assign", inputs={"X": value}, outputs={"Out": copied})
    return copied
