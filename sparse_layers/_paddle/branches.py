"""PIR's `if` as one operator, which reads its condition and all that its branches use."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import paddle

from .operators import Operator, Unsupported, Value


class Branch(NamedTuple):
    """The operators of one side of an `if`, and the values that it gives."""

    operators: Sequence[Operator]
    results: Sequence[Value]


@dataclass(frozen=True)
class _Branches:
    """The `Recipe` of an `if`. `outer` has the keys of its operands after the condition."""

    sides: tuple[Branch, ...]
    outer: tuple[Hashable, ...]

    def function_for(self, op: Operator) -> Callable[..., list[Any]]:
        if lacking := [own.kind for side in self.sides for own in side.operators if not own.recipe]:
            raise Unsupported(*lacking)
        return self._run

    def _run(self, condition: Any, *operands: Any) -> list[Any]:
        sides = [partial(_results, side, dict(zip(self.outer, operands))) for side in self.sides]
        if paddle.in_dynamic_mode():
            return sides[0 if bool(condition) else 1]()
        return list(paddle.utils.flatten(paddle.static.nn.cond(condition, *sides)))


def branching(condition: Value, sides: Sequence[Branch], outputs: list[Value]) -> Operator:
    """Return the operator that gives the first side's results if `condition` holds."""
    sides, outer = list(map(_pruned, sides)), dict[Hashable, Value]()
    for side in sides:
        own = {value.key for op in side.operators for value in op.outputs}
        read = [*(value for op in side.operators for value in op.operands()), *side.results]
        outer |= {value.key: value for value in read if value.key not in own}
    inputs = {"condition": [condition], "x": list(outer.values())}
    return Operator("if", inputs, outputs, {}, recipe=_Branches(tuple(sides), tuple(outer)))


def _pruned(side: Branch) -> Branch:
    wanted, needed = {value.key for value in side.results}, []
    for op in reversed(side.operators):
        if any(value.key in wanted for value in op.outputs):
            needed.append(op)
            wanted.update(value.key for value in op.operands())
    return Branch(needed[::-1], side.results)


def _results(side: Branch, values: dict[Hashable, Any]) -> list[Any]:
    for op in side.operators:
        assert op.recipe is not None
        results = op.recipe.function_for(op)(*(values[value.key] for value in op.operands()))
        values.update(zip((value.key for value in op.outputs), results))
    return [values[value.key] for value in side.results]
