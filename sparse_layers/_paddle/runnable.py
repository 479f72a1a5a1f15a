"""Reading a saved program without loops as operators that can run, in either IR.

Each value is written once, and an operator's outputs are its main one and the others that are used.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import old_ir, saved
from .branches import Branch, branching
from .operators import (
    OLD_IR_MAIN_OUTPUTS,
    Operator,
    Unsupported,
    Value,
    declaration,
    from_live_pir,
    key_of,
    pir,
    value_of,
)
from .routines import LIST_PARTS, constant_settings, core, has_function, plain, routine_of

# The operators that only connect others, by their names in `Operator.kind`.
_WIRING = {"feed", "fetch", "data", "parameter", "combine", "shadow_output", "slice", "split"}
_BRANCHING = {"if", "yield"}
# Named as if in place, but they leave their first input as it is.
_HARMLESS = ("batch_norm", "share_data")


def reads_pir() -> bool:
    """Whether this Paddle can open a `.json` program."""
    return hasattr(core.libpaddle, "deserialize_pir_program")


def unknown_kinds(path: Path) -> set[str]:
    """Return the operators in a file that this Paddle lacks, which could crash its parser."""
    if path.suffix != saved.PIR:
        blocks = saved.proto.ProgramDesc.FromString(path.read_bytes()).blocks
        return {op.type for block in blocks for op in block.ops} - set(core.get_all_op_names())
    kinds = {operator.kind for operator in saved.read_operators(path)} - _WIRING - _BRANCHING
    return {kind for kind in kinds if not (has_function(kind) or hasattr(core.pir.ops, kind))}


def read_operators(path: Path) -> list[Operator]:
    """Return the operators in a program's file, through Paddle's own parser.

    Inputs, outputs and stored tensors are declared by "feed", "fetch" and "parameter". A stored
    tensor that the program writes to is declared again at that place, with `is_changed`.
    """
    return list(_from_pir(path) if path.suffix == saved.PIR else _from_old_ir(path.read_bytes()))


def _from_old_ir(data: bytes) -> Iterator[Operator]:
    program = old_ir.parse(data)
    block = program.blocks[0]
    variables = {variable.name: variable for variable in block.vars}
    current: dict[str, Hashable] = {}  # the latest value of each variable that has been written

    def value(name: str) -> Value:
        return Value(current.get(name, name), tuple(saved.tensor_type(variables[name]).dims))

    stored = {name for name, variable in variables.items() if saved.is_stored(variable)}
    for name in sorted(stored):
        yield declaration("parameter", value(name), dtype=saved.dtype_name(variables[name]))
    last_read = {n: index for index, op in enumerate(block.ops) for n in old_ir.names_read(op)}
    for index, op in enumerate(block.ops):
        found, written = saved.old_ir_operator(op, value), old_ir.names_written(op)
        if op.type == "feed":
            dtype = saved.dtype_name(variables[written[0]])
            yield declaration("feed", value(written[0]), col=found.attributes["col"], dtype=dtype)
            continue
        if op.type == "fetch":
            yield found
            continue
        if found.kind == "batch_norm":  # whose statistics are outputs too, though unchanged
            written = [name if name not in stored else "" for name in written]
        for read in found.operands():
            if read.key in stored and read.key in written:
                yield declaration("parameter", read, is_changed=True)
        if wanted := _wanted_outputs(op, [last_read.get(name, -1) > index for name in written]):
            current |= {written[position]: (written[position], index) for position in wanted}
            recipe = old_ir.OldRecipe.of(op, variables, wanted, program.op_version_map)
            yield replace(found, outputs=[value(written[p]) for p in wanted], recipe=recipe)


def _wanted_outputs(op: Any, is_read: list[bool]) -> list[int]:
    """Return the positions of the main outputs and of each slot that is read; none if no slot is.

    PIR has dropped many of the outputs that only training reads.
    """
    slots = [slot.parameter for slot in op.outputs for _ in slot.arguments]
    used = {slot for slot, flag in zip(slots, is_read) if flag}
    main = [position for position, slot in enumerate(slots) if slot in OLD_IR_MAIN_OUTPUTS]
    rest = [position for position, slot in enumerate(slots) if slot in used]
    return list(dict.fromkeys(main + rest)) if used else []


def _from_pir(path: Path) -> Iterator[Operator]:
    program = pir.Program()
    core.deserialize_pir_program(str(path), program)
    yield from _from_pir_block(program.global_block(), {})


def _from_pir_block(block: Any, overwritten: dict[Hashable, Hashable]) -> Iterator[Operator]:
    """Yield a block's operators. `overwritten` leads from each changed value to its successor."""

    def value(live: Any) -> Value:
        key = live.name if live.get_defining_op().name() == "pd_op.feed" else key_of(live)
        while key in overwritten:
            key = overwritten[key]
        return Value(key, value_of(live).shape)

    for op in block.ops:
        found = from_live_pir(op)
        if found.kind in ("parameter", "data", "feed"):
            yield _source(op)
        elif found.kind in ("fetch", "shadow_output"):
            column = {name: found.attributes[name] for name in {"col"} & found.attributes.keys()}
            yield declaration("fetch", value(op.operand_source(0)), **column)
        elif found.kind == "yield":
            yield Operator("yield", {"x": list(map(value, op.operands_source()))}, [], {})
        elif found.kind == "if":
            sides = [_branch(each, overwritten) for each in op.blocks()]
            yield branching(value(op.operand_source(0)), sides, list(map(value, op.results())))
        elif op.name() not in ("builtin.combine", *LIST_PARTS):
            yield _runnable(found, value)
            if found.overwrites and found.kind not in _HARMLESS:
                target = op.operand_source(1 if found.kind == "where" else 0)
                if _is_stored(target.get_defining_op()):
                    yield declaration("parameter", Value(key_of(target)), is_changed=True)
                overwritten[value(target).key] = found.outputs[0].key


def _branch(block: Any, overwritten: dict[Hashable, Hashable]) -> Branch:
    """Return one side of an `if`, or raise NotImplementedError if it changes an outer value."""
    changed = dict(overwritten)
    operators = list(_from_pir_block(block, changed))
    own = {value.key for op in operators if op.kind != "parameter" for value in op.outputs}
    if changed.keys() - overwritten.keys() - own:
        raise NotImplementedError("its control flow changes a tensor in place")
    return Branch(operators, [v for op in operators if op.kind == "yield" for v in op.operands()])


def _is_stored(op: Any) -> bool:
    """Whether a live PIR operator stands for a stored tensor."""
    is_fed = op.name() in ("pd_op.data", "pd_op.feed")
    return op.name() == "builtin.parameter" or (is_fed and op.attrs().get("persistable") == [True])


def _source(op: Any) -> Operator:
    """Return the declaration of the input or the stored tensor that a PIR operator stands for."""
    found, result = op.attrs(), op.result(0)
    value = Value(found.get("parameter_name") or found["name"], tuple(result.shape))
    dtype, trainable = result.dtype.name.lower(), next(iter(found.get("trainable", ())), None)
    kind = "parameter" if _is_stored(op) else "feed"
    return declaration(kind, value, dtype=dtype, trainable=trainable)


def _runnable(found: Operator, value: Callable[[Any], Value]) -> Operator:
    """Return a live PIR operator with its recipe, and with nothing of Paddle's program."""
    op, recipe = found.live, None
    slots = [list(_tensors_of(result)) for result in op.results()]
    used = [slot for slot in slots[1:] if not all(part.use_empty() for part in slot)]
    outputs = [part for slot in (*slots[:1], *used) for part in slot]
    is_paddles = op.name().startswith("pd_op.")
    constants = constant_settings(op) if is_paddles else {}
    inputs = {slot: values for slot, values in found.inputs.items() if slot not in constants}
    free: list[Any] = [each.live.id for values in inputs.values() for each in values]

    def place(live: Any) -> int:
        position = free.index(live.id)
        free[position] = None  # an operator may read one value twice
        return position

    with suppress(Unsupported):
        recipe = routine_of([op], outputs, place) if is_paddles else None
    return Operator(
        found.kind,
        {slot: [value(each.live) for each in values] for slot, values in inputs.items()},
        [replace(value_of(live), live=None) for live in outputs],
        {name: plain(held, op) for name, held in found.attributes.items()} | constants,
        settings=found.settings.union(constants),
        recipe=recipe,
    )


def _tensors_of(result: Any) -> Iterator[Any]:
    """Yield a result, or for a list the tensors that are taken from it."""
    if result.initialized():
        users = result.all_used_ops()
        if not users or any(user.name() not in LIST_PARTS for user in users):
            yield result
        yield from (part for user in users if user.name() in LIST_PARTS for part in user.results())
