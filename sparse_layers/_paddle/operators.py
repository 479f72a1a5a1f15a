"""A common representation of operators from PIR (Paddle 3), the old IR and saved files."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from .private import PrivateModule

framework = PrivateModule("paddle.base.framework", "working on static programs")
pir = PrivateModule("paddle.pir", "working on static programs")

PIR_SOURCES = ("builtin.parameter", "pd_op.data")
_PIR_WIRING = (*PIR_SOURCES, "builtin.combine")  # a reader of a list has its parts as inputs

_OLD_IR_KINDS = {
    **{f"elementwise_{old}": new for old, new in [("sub", "subtract"), ("mul", "multiply")]},
    **{f"elementwise_{old}": new for old, new in [("div", "divide"), ("add", "add")]},
    **{f"elementwise_{name}": f"{name}imum" for name in ("max", "min")},
    **{f"reduce_{name}": name for name in ("sum", "mean", "max", "min")},
    **{f"{name}2": name for name in ("reshape", "transpose", "squeeze", "unsqueeze")},
    **{f"hard_{name}": f"hard{name}" for name in ("swish", "sigmoid")},
    **dict.fromkeys(["lookup_table", "lookup_table_v2"], "embedding"),
    "sum": "add_n",
    "grid_sampler": "grid_sample",
    "fill_constant": "full",
    "fill_any_like": "full_like",
    "flatten_contiguous_range": "flatten",
}
OLD_IR_MAIN_OUTPUTS = ("Out", "Y", "Output")
_OLD_IR_ATTRIBUTES = {"dim": "axis", "dropout_implementation": "mode", "ksize": "kernel_size"}
# The old IR's attributes that PIR takes as inputs, and the operator that makes each a constant.
_CONSTANT_INPUTS = {"axis": "full_int_array", "kernel_size": "full_int_array", "scale": "full"}
# Old-IR spellings that some PIR operators also use.
_SLOTS = {"w": "weight", "masterparam": "master_param"}
_ATTRIBUTES = {"data_layout": "data_format", "trans_x": "transpose_x", "trans_y": "transpose_y"}
# The value at which each of these attributes changes nothing.
_NEUTRAL: dict[str, dict[str, object]] = {
    "hardswish": {"threshold": 6, "scale": 6, "offset": 3},
    "relu6": {"threshold": 6},
    "swish": {"beta": 1},
    "matmul": {"alpha": 1, "head_number": 1},
    "mul": {"y_num_col_dims": 1},
    "matmul_with_flatten": {"y_num_col_dims": 1},
    "fc": {"activation_type": "", "padding_weights": False},
    "pool2d": {"dilations": [1, 1]},
}


@dataclass(frozen=True)
class Value:
    """An input or output of an operator. A size of -1 may be anything."""

    key: Hashable  # the name, for an input or a stored tensor
    shape: tuple[int, ...] = ()
    live: Any = field(default=None, compare=False, repr=False)  # Paddle's own object


class Unsupported(ValueError):
    """Paddle has no function for some operators. The arguments are their kinds."""


class Recipe(Protocol):
    """What its IR needs to run an operator again. It is plain data, and can be pickled."""

    def function_for(self, op: Operator) -> Callable[..., list[Any]]:
        """Return the function from the operands to the outputs, for `op` as it is now.

        Raises:
            Unsupported: If Paddle has no function for the operator.
        """


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator of either IR, described with PIR's names.

    Attributes:
        inputs: The values of each used slot, by lower-case slot name. Where PIR has no slot names,
            as for a custom operator, the position is the name.
        outputs: The output values, with the main output first.
        overwrites: Whether the operator may change a value that already exists.
        live: Paddle's own operator object, or None for an operator read from a file.
        settings: The attributes that bear on the result, unlike notes for training or a device,
            and unlike those with a value that changes nothing.
        body: The operators of its branches or its loop.
        recipe: How to run the operator, if it was loaded to be run.
    """

    kind: str
    inputs: dict[str, list[Value]]
    outputs: list[Value]
    attributes: dict[str, Any]
    overwrites: bool = False
    live: Any = None
    settings: frozenset[str] = frozenset()
    body: tuple[Operator, ...] = ()
    recipe: Recipe | None = None

    def keys(self, slot: str) -> list[Hashable]:
        """Return the keys of the values in one input slot, or an empty list if it is unused."""
        return [value.key for value in self.inputs.get(slot, ())]

    def operands(self) -> list[Value]:
        """Return the input values of all slots."""
        return [value for values in self.inputs.values() for value in values]


def declaration(kind: str, value: Value, **attributes: Any) -> Operator:
    """Return the operator by which a reader of files names an input, a stored tensor or an output.

    Args:
        kind: "feed", "parameter" or "fetch".
    """
    inputs, outputs = ({"x": [value]}, []) if kind == "fetch" else ({}, [value])
    return Operator(kind, inputs, outputs, attributes)


def flattened(operators: Iterable[Operator]) -> Iterator[Operator]:
    """Yield each operator, followed by the operators of its branches and loops."""
    for operator in operators:
        yield operator
        yield from flattened(operator.body)


def is_value(candidate: object) -> bool:
    """Whether `candidate` is a value of a static program, in either IR."""
    return _is_old_ir_variable(candidate) or isinstance(candidate, pir.Value)


def _is_old_ir_variable(value: object) -> bool:
    """Whether `value` is a `Variable` of the old IR."""
    # In eager mode, Paddle 2.6's `isinstance(value, Variable)` tests for a tensor instead.
    return issubclass(type(value), framework.Variable)


def key_of(live: Any) -> Hashable:
    """Return a hashable key for a Paddle value: its name, or its id for an intermediate in PIR.

    Compare keys, because `==` on the values would add an operator to the program.
    """
    return (
        live.name if _is_old_ir_variable(live) or _producer_name(live) in PIR_SOURCES else live.id
    )


def value_of(live: Any) -> Value:
    """Wrap a Paddle value of either IR in a `Value`. The shape is empty unless it is a tensor."""
    if _is_old_ir_variable(live):
        has_shape = live.type.name in ("LOD_TENSOR", "DENSE_TENSOR")
    else:
        has_shape = live.is_dense_tensor_type()
    return Value(key_of(live), tuple(live.shape) if has_shape else (), live)


def is_float32(value: Value) -> bool:
    """Whether a live value is a float32 tensor. Each IR has its own type for dtypes."""
    return value.live.dtype.name in ("FP32", "FLOAT32")


def in_block(block: Any) -> list[Operator]:
    """Return the operators that compute something in a live block, in execution order."""
    if not isinstance(block, framework.Block):
        return [from_live_pir(op) for op in block.ops if op.name() not in _PIR_WIRING]
    seen: set[str] = set()
    return [_from_live_old_ir(op, seen) for op in block.ops]


def _body_of(op: Any) -> tuple[Operator, ...]:
    """Return the operators in the branches or the loop of a live operator."""
    if isinstance(op, framework.Operator):
        numbers = [op._block_attr_id("sub_block")] if op.has_attr("sub_block") else []
        numbers += op._blocks_attr_ids("blocks") if op.has_attr("blocks") else []
        blocks = map(op.block.program.block, numbers)
    else:
        blocks = op.blocks()
    return tuple(operator for block in blocks for operator in in_block(block))


def pir_name(name: str) -> str:
    """Return the name that an attribute of PIR has in an `Operator`."""
    return _ATTRIBUTES.get(name, name)


def old_ir_name(kind: str, name: str) -> str:
    """Return the name that an old-IR attribute has in an `Operator` of this kind."""
    if (kind, name) == ("transpose", "axis"):
        return "perm"
    return pir_name(_OLD_IR_ATTRIBUTES.get(name, name.lower()))


def from_pir(
    kind: str,
    inputs: Mapping[str, list[Value]],
    outputs: list[Value],
    raw_attributes: Mapping[str, Any],
    settings: Iterable[str] = (),
) -> Operator:
    """Build an `Operator` from a PIR operator's parts, normalising slot and attribute names."""
    slots = {_SLOTS.get(slot, slot): values for slot, values in inputs.items() if values}
    attributes = {pir_name(name): value for name, value in raw_attributes.items()}
    neutral = _NEUTRAL.get(kind.rstrip("_"), {})
    idle = {name for name, value in neutral.items() if attributes.get(name) == value}
    names = frozenset(map(pir_name, settings)) - idle
    # A trailing underscore marks the in-place form.
    return Operator(kind.rstrip("_"), slots, outputs, attributes, kind.endswith("_"), None, names)


def from_old_ir(
    kind: str,
    inputs: Mapping[str, list[Value]],
    outputs: Mapping[str, list[Value]],
    raw_attributes: Mapping[str, Any],
) -> Operator:
    """Build an `Operator` from an old-IR operator's parts, translating the names to PIR's."""
    declared, kind = _declared_in_old_ir(kind), _OLD_IR_KINDS.get(kind, kind.removesuffix("_v2"))
    names = {name: old_ir_name(kind, name) for name in raw_attributes}
    attributes = {names[name]: value for name, value in raw_attributes.items()}
    neutral = _NEUTRAL.get(kind, ())
    settings = [
        names[name]
        for name, value in raw_attributes.items()
        if name in declared or name in neutral or _switches_on_fusion(name, value)
    ]
    if attributes.get("reduce_all"):
        attributes["axis"] = []
    slots = sorted(outputs, key=lambda slot: slot not in OLD_IR_MAIN_OUTPUTS)
    written = [value for slot in slots for value in outputs[slot]]
    # A norm lists its stored statistics as outputs, unchanged in eval mode.
    read = {value.key for values in inputs.values() for value in values}
    results = [*written[:1], *(value for value in written[1:] if value.key not in read)]
    lower_case = {slot.lower(): values for slot, values in inputs.items()}
    return from_pir(kind, lower_case, results, attributes, settings)


def _switches_on_fusion(name: str, value: object) -> bool:
    """Whether an attribute that an earlier Paddle wrote adds a step. A number only tunes one."""
    return name.startswith("fuse_") and isinstance(value, (bool, str)) and bool(value)


def _declared_in_old_ir(kind: str) -> set[str]:
    """Return the attributes that an old-IR operator's definition has, without those of all."""
    definition = framework.OpProtoHolder.instance().op_proto_map.get(kind)
    own = (a.name for a in (definition.attrs if definition else ()) if not a.extra)
    return {name for name in own if not name.startswith("op_") and name != "use_cudnn"}


def from_live_pir(op: Any) -> Operator:
    """Convert an operator of an in-memory PIR program to an `Operator`."""
    dialect, _, kind = op.name().partition(".")
    is_plain = dialect in ("pd_op", "custom_op") and not op.num_regions()
    operands = op.operands_source()
    named = is_plain and dialect == "pd_op"
    slots = dict(zip(op.get_input_names() if named else map(str, range(len(operands))), operands))
    raw_attributes = op.attrs() if is_plain else {}
    for slot, constant in _CONSTANT_INPUTS.items():
        if slot in slots and _producer_name(slots[slot]) == f"pd_op.{constant}":
            raw_attributes[slot] = slots[slot].get_defining_op().attrs()["value"]
    inputs = {slot: _operand_values(live) for slot, live in slots.items()}
    outputs = [value_of(v) for v in op.results() if v.initialized()]
    found = from_pir(kind, inputs, outputs, raw_attributes, op.get_attr_names() if named else ())
    overwrites = found.overwrites or bool(op.num_regions())
    return replace(found, overwrites=overwrites, live=op, body=_body_of(op))


def _operand_values(live: Any) -> list[Value]:
    """Return the values in a PIR operand: several for a combined list, none for an unset one."""
    if _producer_name(live) == "builtin.combine":
        return [
            v for part in live.get_defining_op().operands_source() for v in _operand_values(part)
        ]
    return [value_of(live)] if live.initialized() else []


def _producer_name(live: Any) -> str | None:
    """Return the name of the PIR operator that produces a value, or None."""
    source = live.get_defining_op() if live.initialized() else None
    return None if source is None else source.name()


def _from_live_old_ir(op: Any, seen: set[str]) -> Operator:
    """Convert an operator of an in-memory old-IR program to an `Operator`.

    `seen` holds the variable names used so far, to detect overwrites. This operator's are added.
    """

    def value(name: str) -> Value:
        variable = op.block._find_var_recursive(name)
        return Value(name) if variable is None else value_of(variable)

    found = from_old_ir(
        op.type,
        {slot: list(map(value, op.input(slot))) for slot in op.input_names},
        {slot: list(map(value, op.output(slot))) for slot in op.output_names},
        {name: op.attr(name) for name in op.attr_names if "block" not in name},
    )
    seen.update(op.input_arg_names)
    overwrites = op.has_attr("sub_block") or not seen.isdisjoint(op.output_arg_names)
    seen.update(op.output_arg_names)
    return replace(found, overwrites=overwrites, live=op, body=_body_of(op))
