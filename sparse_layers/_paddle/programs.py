"""A static program's parameters, masks and scope, in either IR."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, static

from .instances import search_heap
from .operators import PIR_SOURCES, Operator, framework, in_block, pir
from .private import PrivateModule
from .tensors import alias

_C_ops = PrivateModule("paddle._C_ops", "masking static programs")
core = PrivateModule("paddle.base.core", "masking static programs")
pass_base = PrivateModule("paddle.distributed.passes.pass_base", "masking static programs")


def is_program(candidate: object) -> bool:
    return isinstance(candidate, (framework.Program, pir.Program))


def program_of(variable: Any) -> Any:
    return variable.block.program


def live_programs() -> list[Any]:
    """Return all live old-IR programs, including the clones that `paddle.Model` makes."""
    return search_heap(framework.Program)


def parameters(program: Any) -> dict[str, Any]:
    """Return the program's parameters by name, in the order of their creation."""
    found = program.global_block().all_parameters()
    if not found and not _is_pir(program):
        # In a program from `load_inference_model`, parameters are plain persistable variables.
        stored_variables = (v for v in program.list_vars() if v.persistable)
        found = [v for v in stored_variables if v.type.name in ("LOD_TENSOR", "DENSE_TENSOR")]
    return {p.name: p for p in (reversed(found) if _is_pir(program) else found)}


def is_trainable(parameter: Any) -> bool:
    return not parameter.stop_gradient


def operators(program: Any) -> list[Operator]:
    """Return the operators of a program, with those of any open branch, in execution order."""
    if _is_pir(program):
        return in_block(program.global_block())
    # A branch that is still being built belongs to no operator yet.
    open_blocks = [open_block(program)]
    while open_blocks[0].parent_idx >= 0:
        open_blocks.insert(0, program.block(open_blocks[0].parent_idx))
    return [operator for block in open_blocks for operator in in_block(block)]


def _is_pir(program: Any) -> bool:
    return not isinstance(program, framework.Program)


def add_mask(main: Any, startup: Any, weight: Any, name: str, masters: list[str]) -> None:
    """Append operators that multiply a weight and its master copies by the mask `name`.

    The mask is created, filled with ones, if it does not exist. The operators go at the end of the
    program, or of the branch that is being built.
    """
    block = open_block(main)
    with static.program_guard(main, startup):
        mask = parameters(main).get(name)
        if mask is None:
            ones = paddle.ParamAttr(name, paddle.nn.initializer.Constant(1.0), trainable=False)
            mask = paddle.create_parameter(weight.shape, weight.dtype, attr=ones)
            mask.stop_gradient = True
            mask.is_distributed = getattr(weight, "is_distributed", False)
        multiply = _multiply_in_pir if _is_pir(main) else _multiply_in_old_ir
        for target in (weight, *(_persistent_variable(main, master) for master in masters)):
            multiply(block, target, mask)


def open_block(program: Any) -> Any:
    """Return the block of `program` that new operators should be appended to."""
    if not _is_pir(program):
        # In a branch, the update goes to the block of its backward pass.
        block = program.current_block()
        return program.block(block.backward_block_idx) if block.backward_block_idx > 0 else block
    building = static.default_main_program() is program
    return pir.get_current_insertion_point().block() if building else program.global_block()


def _persistent_variable(program: Any, name: str) -> Any:
    """Return the persistent variable called `name` in the program's global block."""
    if not _is_pir(program):
        return program.global_block().var(name)
    sources = (op for op in program.global_block().ops if op.name() in PIR_SOURCES)
    return next(op.result(0) for op in sources if op.result(0).name == name)


def _multiply_in_pir(block: Any, target: Any, mask: Any) -> None:
    """Append an in-place `target *= mask` to a PIR block, marked as an optimizer operator."""
    before = len(block.ops)
    pir.set_insertion_point_to_block_end(block)
    _C_ops.multiply_(target, mask if mask.dtype == target.dtype else mask.astype(target.dtype))
    for op in block.ops[before:]:
        op.op_role = int(core.op_proto_and_checker_maker.OpRole.Optimize)


def _multiply_in_old_ir(block: Any, target: Any, mask: Any) -> None:
    """Append an in-place `target *= mask` to an old-IR block, marked as an optimizer operator."""
    # Operators with the optimizer role move with the update, and `clone(for_test=True)` drops them.
    with block.program._optimized_guard([]):
        factor = mask
        if mask.dtype != target.dtype:
            factor = block.create_var(shape=mask.shape, dtype=target.dtype)
            types = {"in_dtype": mask.dtype, "out_dtype": target.dtype}
            block.append_op(type="cast", inputs={"X": mask}, outputs={"Out": factor}, attrs=types)
        block.append_op(
            type="elementwise_mul", inputs={"X": target, "Y": factor}, outputs={"Out": target}
        )


def keep_masks_with_updates(program: Any, is_mask: Callable[[str], bool]) -> None:
    """Make a program, and its clones, keep the masking operators whenever an update is fetched.

    Given updates in `fetch_list`, the old IR's executor drops every other optimizer operator. A
    PIR program always runs whole.
    """
    if not _is_pir(program):
        vars(program)["clone"] = partial(_clone, program, is_mask)
        vars(program)["_prune_with_input"] = partial(_prune_with_masks, program, is_mask)


def _clone(program: Any, is_mask: Callable[[str], bool], /, *args: Any, **kwargs: Any) -> Any:
    clone = type(program).clone(program, *args, **kwargs)
    keep_masks_with_updates(clone, is_mask)
    return clone


def _prune_with_masks(
    program: Any, is_mask: Callable[[str], bool], feeded_var_names: Any, targets: Any
) -> Any:
    """Cut a program down to `targets`, with the masking operators if a target is an operator."""
    targets = list(targets) if isinstance(targets, list) else [targets]
    if any(isinstance(target, framework.Operator) for target in targets):
        cast_masks: set[str] = set()
        for op in (op for block in program.blocks for op in block.ops):
            if any(is_mask(name) or name in cast_masks for name in op.input_arg_names):
                targets.append(op)
                if op.type == "cast":
                    cast_masks.update(op.output_arg_names)
    pruned = type(program)._prune_with_input(program, feeded_var_names, targets)
    keep_masks_with_updates(pruned, is_mask)
    return pruned


def register_pass(name: str, transform: Callable[[Any, Any], None]) -> None:
    """Register a Paddle pass `name` that calls `transform(main, startup)`.

    The pass runs whichever passes were applied before it.
    """

    base: Any = pass_base.PassBase

    class Pass(base):
        """A pass that calls `transform` and conflicts with no other pass."""

        def apply(self, main_programs: Any, startup_programs: Any, context: Any = None) -> Any:
            # Use a new context, since Paddle skips any pass that follows a fusion pass.
            new_context = super().apply(main_programs, startup_programs)
            if context is not None and self not in context.passes:
                context.passes.append(self)
            return new_context if context is None else context

        def _check_self(self) -> bool:
            return True

        def _check_conflict(self, other_pass: Any) -> bool:
            return True

        def _apply_single_impl(self, main_program: Any, startup_program: Any, context: Any) -> None:
            transform(main_program, startup_program)

    pass_base.register_pass(name)(Pass)


def apply_pass(name: str, main: Any, startup: Any) -> None:
    """Apply a registered pass to a main program and its startup program."""
    pass_base.new_pass(name).apply([main], [startup])


def stored(name: str) -> Tensor | None:
    """Return an eager tensor that shares memory with a variable of the current scope.

    Return None if the variable does not exist or is not initialised.
    """
    variable = static.global_scope().find_var(name)
    if variable is None or not variable.get_tensor()._is_initialized():
        return None
    return alias(variable)


def store(name: str, values: Tensor) -> None:
    """Write `values` to the current scope's variable `name`, creating the variable if needed.

    An existing variable keeps its memory and dtype.
    """
    existing = stored(name)
    if existing is None:
        static.global_scope().var(name).get_tensor()._share_data_with(values.get_tensor())
    else:
        paddle.assign(values.astype(existing.dtype), existing)
