"""Running PIR operators again, in eager mode or in a trace, through Paddle's own functions.

Paddle generates a function in `_C_ops` for each operator, and publishes the order of its arguments.
So nothing here depends on what an operator computes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import paddle

from .operators import Operator, Unsupported, pir_name
from .private import PrivateModule

_C_ops = PrivateModule("paddle._C_ops", "running a loaded program")
core = PrivateModule("paddle.base.core", "running a loaded program")
framework = PrivateModule("paddle.base.framework", "running a loaded program")

LIST_PARTS = ("builtin.split", "builtin.slice")  # which take tensors out of a list
# Paddle's table of signatures lacks its hand-written functions, and gives those of sparse tensors
# for some names. Here, the tensors come before the bar.
_CORRECTIONS = {
    "add_n": "inputs |",
    "assign_value": "| shape dtype values place",
    "cast": "x | dtype",
    "conv2d": "input filter | strides paddings padding_algorithm dilations groups data_format",
    "conv3d": "input filter | strides paddings padding_algorithm groups dilations data_format",
    "empty": "| shape dtype place",
    "empty_like": "x | dtype place",
    "full_like": "x | value dtype place",
    "leaky_relu": "x | negative_slope",
    "matmul": "x y | transpose_x transpose_y",
    "multiply": "x y |",
    "pow": "x | y",
    "slice": "input | axes starts ends infer_flags decrease_axis",
    "split": "x | sections axis",
}
_LISTS_OF_INTEGERS = {
    *("shape", "starts", "ends", "strides", "steps", "sections", "repeat_times", "paddings"),
    *("kernel_size", "shifts", "output_size", "offsets"),
}
_BEFORE_THE_START = -(2**31) + 1
_HOST_VALUES = 8  # a tensor up to this size that the program makes on the CPU holds sizes or axes


@dataclass(frozen=True)
class _Slot:
    """A routine's input or a call's result, or with `index` one tensor of that list."""

    number: int
    index: int | None = None


class _Sizes(list[_Slot]):
    """A list of integers that the program computes, each in a tensor of its own."""


class _Setting(list[_Slot]):
    """The one tensor that holds a setting which the program computes, such as an axis."""


class _SizesInOne(_Setting):
    """A list of integers that the program computes, all in one tensor."""


@dataclass(frozen=True)
class _Dtype:
    name: str | None


@dataclass(frozen=True)
class _Place:
    on_host: bool


@dataclass(frozen=True)
class _Call:
    """A function of `_C_ops`, its arguments, and the slots that its results go to."""

    name: str
    tensors: list[Any]
    settings: dict[str, Any]  # by their names in `Operator.attributes`
    results: tuple[int, ...]
    public_results: tuple[int, ...]  # without those that only the backward pass needs


@dataclass(frozen=True)
class Routine:
    """A few PIR operators as plain data, which can be copied, pickled and called.

    The routine of a single operator is that operator's `Recipe` too.

    Attributes:
        inputs: For each input's slot, its position among the arguments of a call.
    """

    calls: tuple[_Call, ...]
    inputs: dict[int, int]
    outputs: tuple[_Slot, ...]

    def __call__(self, *arguments: Any) -> list[Any]:
        slots = {slot: arguments[position] for slot, position in self.inputs.items()}
        for call in self.calls:
            returned = _run(call.name, _resolved([*call.tensors, *call.settings.values()], slots))
            values = returned if isinstance(returned, tuple) else (returned,)
            is_whole = len(values) == len(call.results)
            slots.update(zip(call.results if is_whole else call.public_results, values))
        return [_resolved(output, slots) for output in self.outputs]

    def function_for(self, op: Operator) -> Routine:
        (call,) = self.calls
        settings = {name: op.attributes.get(name, old) for name, old in call.settings.items()}
        return replace(self, calls=(replace(call, settings=settings),))


def routine_of(ops: Sequence[Any], outputs: Sequence[Any], place: Callable[[Any], int]) -> Routine:
    """Return a routine that runs live PIR `ops` and gives `outputs`.

    Args:
        place: Gives the position among the routine's arguments, for each use of an outside value.

    Raises:
        Unsupported: If Paddle has no function for one of the operators.
    """
    recorder = _Recorder(place)
    calls = tuple(map(recorder.call_of, ops))
    results = tuple(map(recorder.reference, outputs))
    needed: set[int] = {slot.number for slot in results}
    kept = []
    for call in reversed(calls):  # which drops the constants that became arguments
        if needed.intersection(call.results):
            kept.append(call)
            leaves = paddle.utils.flatten([call.tensors, call.settings])
            needed.update(leaf.number for leaf in leaves if isinstance(leaf, _Slot))
    return Routine(tuple(reversed(kept)), recorder.inputs, results)


def constant_settings(op: Any) -> dict[str, Any]:
    """Return the settings that PIR passes to a live operator as inputs, but that are constants."""
    if (name := _function_for(op.name().partition(".")[2])) is None:
        return {}
    operands, parameters = zip(op.get_input_names(), op.operands_source()), signatures()[name][1]
    found = {slot: _constant(slot, value) for slot, value in operands if slot in parameters}
    return {parameter: value for parameter, value in found.items() if value is not None}


def has_function(kind: str) -> bool:
    """Whether Paddle has a function for the PIR operator `kind`."""
    return _function_for(kind) is not None


class _Recorder:
    """Numbers the values of a routine. Each use of a value that no call has made is an input."""

    def __init__(self, place: Callable[[Any], int]) -> None:
        self.slots: dict[Hashable, int] = {}
        self.inputs, self._place = dict[int, int](), place

    def call_of(self, op: Any) -> _Call:
        kind = op.name().partition(".")[2]
        if (name := _function_for(kind)) is None:
            raise Unsupported(kind)
        operands = dict(zip(op.get_input_names(), op.operands_source()))
        attributes, (count, parameters) = op.attrs(), signatures()[name]
        if count + len(parameters) != len(operands) + len(op.get_attr_names()):
            raise Unsupported(kind)  # a call with the wrong arguments can crash Paddle
        tensors, rest = list(map(self.reference, op.operands_source()[:count])), {}
        for parameter in parameters:
            if parameter in operands:
                rest[pir_name(parameter)] = self._setting(parameter, operands[parameter])
            elif parameter in attributes:
                rest[pir_name(parameter)] = plain(attributes[parameter], op)
            else:
                raise Unsupported(kind)
        results = tuple(map(self._new_slot, op.results()))
        hidden = op.get_output_intermediate_status()
        public = tuple(slot for slot, is_hidden in zip(results, hidden) if not is_hidden)
        return _Call(name, tensors, rest, results, public)

    def reference(self, value: Any) -> Any:
        """Return the slot of a value, a list of slots for a list, or None if it is unset."""
        if (source := _producer(value)) is None:
            return None
        if source.name() == "builtin.combine":
            return list(map(self.reference, source.operands_source()))
        if source.name() in LIST_PARTS and source.operand_source(0).id in self.slots:
            parts = [part.id for part in source.results()]
            index = source.attrs().get("index", parts.index(value.id))
            return _Slot(self.slots[source.operand_source(0).id], index)
        if value.id in self.slots:
            return _Slot(self.slots[value.id])
        number = -1 - len(self.inputs)
        self.inputs[number] = self._place(value)
        return _Slot(number)

    def _setting(self, parameter: str, value: Any) -> Any:
        """Return an attribute that PIR passes as an input; a constant one as a number or list."""
        if (constant := _constant(parameter, value)) is not None:
            return constant
        found = self.reference(value)
        if isinstance(found, list):
            return _Sizes(found)
        return found and (_SizesInOne if parameter in _LISTS_OF_INTEGERS else _Setting)([found])

    def _new_slot(self, value: Any) -> int:
        return self.slots.setdefault(value.id, len(self.slots))


def _constant(parameter: str, value: Any) -> Any:
    """Return the number or list that a setting's value holds, or None if it is computed."""
    source = _producer(value)
    kind = source and source.name()
    if kind == "pd_op.full_int_array":
        return list(source.attrs()["value"])
    if kind == "pd_op.full" and prod(source.attrs()["shape"]) == 1:
        found = source.attrs()
        number = found["value"] if "FLOAT" in found["dtype"].name else int(found["value"])
        return [number] if parameter in _LISTS_OF_INTEGERS else number
    return None


def _producer(value: Any) -> Any:
    """Return the operator that makes a value, or None for an optional input that is unset."""
    is_set = value.initialized() if hasattr(value, "initialized") else hash(value)  # as in 2.6
    return value.get_defining_op() if is_set else None


@functools.cache
def signatures() -> dict[str, tuple[int, list[str]]]:
    """Return how many tensors or lists each function takes, and the attributes after them."""
    names, types = _C_ops.get_core_ops_args_info(), _C_ops.get_core_ops_args_type_info()
    tensors = {name: sum(map(bool, types[name])) for name in names}
    found = {name: (count, names[name][count:]) for name, count in tensors.items()}
    for name, text in _CORRECTIONS.items():
        before, after = text.split("|")
        found[name] = len(before.split()), after.split()
    return found


def _function_for(kind: str) -> str | None:
    """Return the function that runs an operator: one that leaves its inputs alone, if any does."""
    known, pure = signatures(), kind.rstrip("_")
    is_same = pure in known and (kind not in known or known[kind] == known[pure])
    return pure if is_same else kind if kind in known else None


def plain(attribute: Any, op: Any) -> Any:
    """Return an attribute in a form that pickles, and that names no device."""
    if isinstance(attribute, core.DataType):
        return _Dtype(None if attribute.name == "UNDEFINED" else attribute.name.lower())
    if isinstance(attribute, core.Place):
        is_small = 0 <= prod(op.attrs().get("shape", [1])) <= _HOST_VALUES
        return _Place(attribute.is_cpu_place() and is_small)
    return attribute


def _resolved(argument: Any, slots: dict[int, Any]) -> Any:
    """Return the value of one argument of a call."""
    if isinstance(argument, _Slot):
        value = slots[argument.number]
        return value if argument.index is None else value[argument.index]
    if isinstance(argument, list):
        items = [_resolved(item, slots) for item in argument]
        if isinstance(argument, _Setting):
            return _as_setting(items[0], is_list=isinstance(argument, _SizesInOne))
        return _as_sizes(items) if isinstance(argument, _Sizes) else items
    if isinstance(argument, _Dtype):
        return argument.name and getattr(paddle, argument.name)
    if isinstance(argument, _Place):
        return core.CPUPlace() if argument.on_host else framework._current_expected_place()
    return argument


def _as_setting(tensor: Any, is_list: bool) -> Any:
    """Return a computed setting. Some eager functions fail on a tensor in place of integers."""
    if not paddle.in_dynamic_mode() or not tensor.dtype.name.startswith("INT"):
        return tensor
    numbers = _as_sizes([tensor])
    return numbers if is_list or len(numbers) != 1 else numbers[0]


def _as_sizes(tensors: list[Any]) -> list[Any]:
    """Return tensors of one integer each in the form that `_C_ops` takes for a list of them."""
    if paddle.in_dynamic_mode():  # where it would read a tensor of shape [1] as -1
        return [int(size) for tensor in tensors for size in tensor.numpy().ravel()]
    if len(tensors) == 1 and prod(tensors[0].shape) != 1:
        return tensors[0]
    if len({tensor.dtype for tensor in tensors}) > 1:
        tensors = [t if t.dtype.name == "INT64" else t.astype("int64") for t in tensors]
    if len({len(tensor.shape) for tensor in tensors}) > 1:
        tensors = [tensor if tensor.shape else tensor.reshape([1]) for tensor in tensors]
    return tensors


def _run(name: str, arguments: list[Any]) -> Any:
    """Call a function of `_C_ops`, without changing any of its arguments."""
    is_eager = paddle.in_dynamic_mode()
    if name in _SUBSTITUTES:
        return _SUBSTITUTES[name](*arguments)
    if name == "assign_value" and is_eager:  # where only the in-place form exists
        name, arguments = "assign_value_", [paddle.empty(*arguments[:2]), *arguments]
    elif name.endswith("_"):
        arguments[0] = paddle.assign(arguments[0])
    elif not is_eager and not hasattr(core.pir.ops, name):
        name += "_"
    return getattr(_C_ops, name)(*arguments)


def _arg_extreme(name: str, x: Any, axis: Any, keepdims: bool, flatten: bool, dtype: Any) -> Any:
    """Paddle 3.3's function takes the arguments of `paddle.argmax`, and aborts on its own."""
    return getattr(paddle, name)(x, None if flatten else axis, keepdims, dtype.name.lower())


def _strided_slice(x: Any, axes: Any, starts: Any, ends: Any, strides: Any) -> Any:
    """Paddle 2 ends a reversed axis at -1, which Paddle 3 takes for the last element."""
    is_constant = all(isinstance(n, int) for n in paddle.utils.flatten([ends, strides]))
    if is_constant and not paddle.__version__.startswith("2."):
        pairs = zip(ends, strides)
        ends = [_BEFORE_THE_START if end == -1 and stride < 0 else end for end, stride in pairs]
    return _C_ops.strided_slice(x, axes, starts, ends, strides)


def _unstack(x: Any, axis: int, count: int) -> Any:
    """Its own backward pass crashes unless every part is used."""
    parts = _C_ops.split_with_num(x, count, axis)
    return [paddle.squeeze(part, axis) for part in parts]


# Stand-ins for the few functions of `_C_ops` that do not compute what their operator does.
_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "argmax": functools.partial(_arg_extreme, "argmax"),
    "argmin": functools.partial(_arg_extreme, "argmin"),
    "strided_slice": _strided_slice,
    "unstack": _unstack,
}
