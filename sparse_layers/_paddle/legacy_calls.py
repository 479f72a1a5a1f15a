"""Running an old-IR operator that has no translation into PIR, through its legacy function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle

from .operators import Unsupported
from .private import PrivateModule

_legacy_C_ops = PrivateModule("paddle._legacy_C_ops", "running a loaded program")
_OUTPUT = -1  # for an argument that is a blank tensor, into which the function writes


@dataclass(frozen=True)
class LegacyCall:
    """A legacy function, with the positions of its arguments and results.

    Attributes:
        tensors: For each tensor argument, its position, a list of positions, None, or `_OUTPUT`.
        settings: The arguments after those.
        results: For each result to return, which of the function's it is, and where in that list.
    """

    kind: str
    tensors: tuple[Any, ...]
    settings: tuple[Any, ...]
    results: tuple[tuple[int, int], ...]

    def __call__(self, *inputs: Any) -> list[Any]:
        if not paddle.in_dynamic_mode():
            raise ValueError(
                f'the operator "{self.kind}" exists only in a .pdmodel; export with pdmodel=True'
            )

        def argument(position: int | None) -> Any:
            if position is None:
                return None
            return paddle.empty([0], inputs[0].dtype) if position == _OUTPUT else inputs[position]

        tensors = paddle.utils.map_structure(argument, list(self.tensors))
        returned = getattr(_legacy_C_ops, self.kind)(*tensors, *self.settings)
        slots = returned if isinstance(returned, tuple) else (returned,)
        return [paddle.utils.flatten(slots[slot])[index] for slot, index in self.results]


def legacy_call(program: Any, wanted: Sequence[int]) -> LegacyCall:
    """Return the call for a program of one operator, whose variables are `in_0`, `out_0` and so on.

    Raises:
        Unsupported: If there is no function, or it would ignore one of the operator's inputs.
    """
    op = program.block(0).op(0)
    kind = op.type()
    names = _legacy_C_ops.get_core_ops_args_info().get(kind)
    used = {slot: op.input(slot) for slot in op.input_names() if op.input(slot)}
    has_computed_attributes = len(op.attr_names(True)) > len(op.attr_names(False))
    if names is None or used.keys() - set(names) or has_computed_attributes:
        raise Unsupported(kind)
    outputs = {slot: op.output(slot) for slot in op.output_names()}
    tensors, settings = list[Any](), list[Any]()
    for name, form in zip(names, _legacy_C_ops.get_core_ops_args_type_info()[kind]):
        positions = [int(variable.removeprefix("in_")) for variable in used.get(name, ())]
        if form == "int":  # the length of a list of outputs
            settings.append(len(outputs.get(name.removesuffix("Num"), ())))
        elif outputs.get(name) and form == "tensor":
            tensors.append(_OUTPUT)
        else:
            tensors.append(positions if form == "list" else next(iter(positions), None))
    for name in (name for name in op.attr_names() if not name.startswith("op_")):
        settings += [name, op.attr(name)]
    places = {
        variable: (number, index)
        for number, slot in enumerate(_legacy_C_ops.get_core_ops_returns_info()[kind])
        for index, variable in enumerate(outputs.get(slot, ()))
    }
    if any(f"out_{position}" not in places for position in wanted):
        raise Unsupported(kind)
    results = tuple(places[f"out_{position}"] for position in wanted)
    return LegacyCall(kind, tuple(tensors), tuple(settings), results)
