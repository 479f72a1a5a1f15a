"""Reading and replacing the operators of the program that is being traced, in either IR."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import paddle
from paddle import static

from . import custom, programs
from .operators import Operator, framework, in_block, key_of, pir
from .private import PrivateModule

jit = PrivateModule("paddle.jit.api", "fusing a program as it is saved")


def before_each_save(hook: Callable[[Any, Any, Mapping[str, Any]], None]) -> None:
    """Have `paddle.jit.save` first call `hook(layer, input_spec, keywords)`. Repeats do nothing."""
    jit._register_save_pre_hook(hook)


def open_operators() -> list[Operator]:
    """Return the operators of the block that is being traced, in order."""
    return in_block(programs.open_block(static.default_main_program()))


def readers() -> Counter[Hashable]:
    """Count how often each value is read in the program traced so far, including nested blocks."""
    program = static.default_main_program()
    if framework.in_pir_mode():
        results = (value for op in programs.open_block(program).ops for value in op.results())
        return Counter({key_of(v): len(v.all_used_ops()) for v in results if v.initialized()})
    operators = (op for block in program.blocks for op in block.ops)
    return Counter(name for op in operators for name in op.input_arg_names)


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
        return result
    pir.set_insertion_point(old.live)
    try:
        output = custom.run(kind, inputs, attributes)
    finally:
        pir.set_insertion_point_to_block_end(block)
    result.replace_all_uses_with(output)
    return output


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
