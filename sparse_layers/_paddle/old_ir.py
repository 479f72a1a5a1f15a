"""One operator of the old IR, which can run in eager mode and be traced into either IR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import static

from .legacy_calls import LegacyCall, legacy_call
from .operators import Operator, Value, framework, old_ir_name, pir
from .private import PrivateModule
from .routines import LIST_PARTS, Routine, core, routine_of
from .saved import old_ir_operator, proto, records_keys, set_attribute, tensor_type

pir_utils = PrivateModule("paddle.pir_utils", "writing a .pdmodel file")

_NOT_OPERATIONS = ("pd_op.feed", "pd_op.fetch", "builtin.combine", *LIST_PARTS)
_TRAINING_OUTPUTS = {"dropout": ["Mask"], "einsum": ["InnerCache", "XShape"]}
_FEED, _FETCH = 9, 10  # the variable types of the two lists


@dataclass(frozen=True)
class OldRecipe:
    """An old-IR operator's `Recipe`. Once it has its routine, it is the operator's function too.

    Attributes:
        program: A serialised program with this operator alone. Its variables are `in_0`, `out_0`
            and so on.
        wanted: The positions of the outputs to return.
        routine: The translation into PIR, or for an operator that has none its legacy function.
    """

    program: bytes
    wanted: tuple[int, ...]
    routine: Any = None

    @classmethod
    def of(
        cls, op: Any, variables: Mapping[str, Any], wanted: Sequence[int], versions: Any
    ) -> OldRecipe:
        """Take an operator's message. `versions` is the `op_version_map` of its program."""
        program = _alone(op, variables)
        # Without its version, Paddle takes an operator for an old one, and empties its `values`.
        program.op_version_map.pair.extend(p for p in versions.pair if p.op_name == op.type)
        return cls(program.SerializeToString(), tuple(wanted))

    def function_for(self, op: Operator) -> OldRecipe:
        program, inputs = proto.ProgramDesc.FromString(self.program), len(op.operands())
        self._update(program.blocks[0], op)
        stored = program.SerializeToString()
        try:
            routine: Routine | LegacyCall = _translated(program, inputs, self.wanted)
        except (ValueError, RuntimeError, NotImplementedError, SystemError):
            routine = legacy_call(core.ProgramDesc(stored), self.wanted)
        return OldRecipe(stored, self.wanted, routine)

    def __call__(self, *inputs: Any) -> list[Any]:
        if paddle.in_dynamic_mode() or framework.in_pir_mode():
            return self.routine(*inputs)
        return self._append_to_trace(inputs)

    def _update(self, block: Any, op: Operator) -> None:
        """Give the block's message the shapes and attributes that `op` has now."""
        values = {f"in_{position}": value for position, value in enumerate(op.operands())}
        values |= {f"out_{position}": value for position, value in zip(self.wanted, op.outputs)}
        for variable in block.vars:
            if (value := values.get(variable.name)) and value.shape:
                tensor_type(variable).dims[:] = value.shape
        original = old_ir_operator(block.ops[0], Value).attributes
        changed = {name: new for name, new in op.attributes.items() if new != original.get(name)}
        if "value" in changed:  # `fill_constant` prefers the number as text
            changed["str_value"] = str(changed["value"])
        for attribute in block.ops[0].attrs:
            if (name := old_ir_name(op.kind, attribute.name)) in changed:
                set_attribute(attribute, changed[name])

    def _append_to_trace(self, inputs: Sequence[Any]) -> list[Any]:
        program = core.ProgramDesc(self.program)
        source, block = program.block(0), static.default_main_program().current_block()
        template = source.op(0)
        variables = {f"in_{position}": value for position, value in enumerate(inputs)}
        for name in (name for name in template.output_arg_names() if name not in variables):
            stored = source.find_var(name.encode())
            fresh = paddle.utils.unique_name.generate(f"{template.type()}.tmp")
            variables[name] = block.create_var(name=fresh, dtype=stored.dtype())
        op = block.desc.append_op()
        op.copy_from(template)
        for slot in template.input_names():
            op.set_input(slot, [variables[name].name for name in template.input(slot)])
        for slot in template.output_names():
            op.set_output(slot, [variables[name].name for name in template.output(slot)])
        for name in set(template.attr_names(True)) - set(template.attr_names(False)):
            held = template.attr(name, True)
            if isinstance(held, list):
                op.set_vars_attr(name, [variables[item.name()].desc for item in held])
            else:
                op.set_var_attr(name, variables[held.name()].desc)
        block.ops.append(framework.Operator(block, op))
        op.infer_var_type(block.desc)
        op.infer_shape(block.desc)
        return [variables[f"out_{position}"] for position in self.wanted]


def parse(data: bytes) -> Any:
    """Return a `.pdmodel` file's message, with the attributes that its Paddle did not have yet."""
    program = core.ProgramDesc(data)
    block = program.block(0)
    for op in map(block.op, range(block.op_size())):
        if op.type() not in ("feed", "fetch"):
            op.check_attrs()
    return proto.ProgramDesc.FromString(program.serialize_to_string())


def names_read(op: Any) -> list[str]:
    """Return the variables that an operator's message reads, as inputs or as attributes."""
    held = (name for a in op.attrs for name in (a.var_name, *a.vars_name) if name)
    return [*(name for slot in op.inputs for name in slot.arguments), *held]


def names_written(op: Any) -> list[str]:
    return [name for slot in op.outputs for name in slot.arguments]


def _translated(program: Any, inputs: int, wanted: Sequence[int]) -> Routine:
    """Return the routine for a program of one operator."""
    block = program.blocks[0]
    main = block.ops.pop()
    _restore_outputs(block, main)
    block.vars.add(name="feed", persistable=True).type.type = _FEED
    block.vars.add(name="fetch", persistable=True).type.type = _FETCH
    for position in range(inputs):
        _add_transfer(block, "feed", "feed", f"in_{position}", position)
    block.ops.append(main)
    for column, position in enumerate(wanted):
        _add_transfer(block, "fetch", f"out_{position}", "fetch", column)
    translated = pir.translate_to_pir(core.ProgramDesc(program.SerializeToString()))
    ops = translated.global_block().ops
    fetched = [item.operand_source(0) for item in ops if item.name() == "pd_op.fetch"]
    computing = [op for op in ops if op.name() not in _NOT_OPERATIONS]
    return routine_of(computing, fetched, lambda fed: fed.get_defining_op().attrs()["col"])


def _restore_outputs(block: Any, op: Any) -> None:
    """Add the outputs for training that an export drops, and that Paddle 2.6's translator needs."""
    present = {slot.parameter for slot in op.outputs}
    for name in set(_TRAINING_OUTPUTS.get(op.type, ())) - present:
        block.vars.add(name=name).type.CopyFrom(block.vars[0].type)
        op.outputs.add(parameter=name, arguments=[name])


@contextmanager
def tracing_old_ir() -> Iterator[None]:
    """Inside the block, `paddle.jit.save` writes a `.pdmodel` file, on Paddle 3 too."""
    if records_keys():
        yield
        return
    with pir_utils.DygraphOldIrGuard():
        yield


def _alone(op: Any, variables: Mapping[str, Any]) -> Any:
    """Return a program with a copy of `op` alone, which has a variable of its own in each place."""
    program = proto.ProgramDesc()
    block = program.blocks.add(idx=0, parent_idx=-1)
    block.ops.append(op)
    counts = {"in": 0, "out": 0}

    def renamed(name: str, side: str) -> str:
        variable = block.vars.add(name=f"{side}_{counts[side]}")
        variable.type.CopyFrom(variables[name].type)
        counts[side] += 1
        return variable.name

    copied = block.ops[0]
    for side, slots in (("in", copied.inputs), ("out", copied.outputs)):
        for slot in slots:
            slot.arguments[:] = [renamed(name, side) for name in slot.arguments]
    if op.type == "batch_norm":  # which must write its statistics where it read them
        read = {f"{slot.parameter}Out": slot.arguments for slot in copied.inputs}
        for slot in (slot for slot in copied.outputs if slot.parameter in read):
            slot.arguments[:] = read[slot.parameter]
    for attribute in copied.attrs:
        if attribute.var_name:
            attribute.var_name = renamed(attribute.var_name, "in")
        attribute.vars_name[:] = [renamed(name, "in") for name in attribute.vars_name]
        if attribute.name == "op_callstack":
            del attribute.strings[:]
    return program


def _add_transfer(block: Any, kind: str, source: str, target: str, column: int) -> None:
    """Add a `feed` or `fetch` operator to a block's message."""
    op = block.ops.add(type=kind)
    op.inputs.add(parameter="X", arguments=[source])
    op.outputs.add(parameter="Out", arguments=[target])
    op.attrs.add(name="col", type=proto.INT, i=column)
