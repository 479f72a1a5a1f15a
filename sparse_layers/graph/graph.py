"""The graph that every pass reads and rewrites."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from .._paddle.operators import Operator, Value, flattened
from .._utils.arrays import Array
from .meanings import writes_in_place


class Input(NamedTuple):
    """An input of a graph. A size of -1 may be anything."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class Stored(NamedTuple):
    """What a graph knows of a stored tensor.

    Attributes:
        name: Its key in the state dict, or else its name in the program.
        dtype: None if the graph was only parsed.
        trainable: None if no file says.
        is_changed: Whether the program writes to it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str | None = None
    trainable: bool | None = None
    is_changed: bool = False


@dataclass(frozen=True, eq=False)
class Graph:
    """Operators in running order, linked by the keys of their values. A rewrite makes a new graph.

    `reading` makes one from a file or a live model, and says which fields each source fills.

    Attributes:
        output_names: The names under which a predictor gives the outputs.
        stored: The parameters and buffers, by the keys of their values.
        tensors: Their contents, by the same keys.
        is_pir: Whether it was read from a `.json` file, and so cannot be traced into the old IR.
        program: The live program, which owns the Paddle objects that its operators refer to.
    """

    operators: Sequence[Operator]
    inputs: Sequence[Input] = ()
    outputs: Sequence[Value] = ()
    output_names: Sequence[str] = ()
    stored: Mapping[Hashable, Stored] = field(default_factory=dict)
    tensors: Mapping[Any, Array] = field(default_factory=dict)
    is_pir: bool = False
    program: Any = field(default=None, repr=False)

    @cached_property
    def all_operators(self) -> list[Operator]:
        """The operators with those inside branches and loops."""
        return list(flattened(self.operators))

    def readers(self, key: Hashable) -> list[tuple[str, Operator]]:
        """Return each operator that reads a value, at any depth, with the slot that it is in."""
        return self._readers.get(key, [])

    def reads(self, key: Hashable) -> int:
        """Count how often a value is read. Being an output of the graph counts too."""
        return len(self.readers(key)) + sum(value.key == key for value in self.outputs)

    def writer(self, value: Value) -> Operator | None:
        """Return the operator whose main output is `value`."""
        return self._writers.get(value.key)

    def only_writer(self, value: Value, *kinds: str) -> Operator | None:
        """Return the writer of `value`, if it is of one of `kinds` and the value is read once."""
        op = self.writer(value)
        return op if op and op.kind in kinds and self.reads(value.key) == 1 else None

    def only_reader(self, op: Operator) -> Operator | None:
        """Return the operator that alone reads the main output of `op`, unless it is nested."""
        key = op.outputs[0].key
        readers = [reader for _, reader in self.readers(key) if reader in self._positions]
        return readers[0] if readers and self.reads(key) == 1 else None

    def can_merge(self, *ops: Operator) -> bool:
        """Whether `ops` can all run where the last runs: no write in place comes between them."""
        places = [self._positions[op] for op in ops]
        is_ordered = places[-1] == max(places)
        others_read = any(self.reads(value.key) for op in ops for value in op.outputs[1:])
        unchanged = self._writes_before[min(places)] == self._writes_before[places[-1] + 1]
        return is_ordered and unchanged and not others_read

    def needed_by(self, values: Iterable[Value], known: Container[Hashable] = ()) -> list[Operator]:
        """Return the operators that `values` depend on, given that the `known` ones are at hand."""
        wanted, found = {value.key for value in values}, []
        for op in reversed(self.operators):
            if any(value.key in wanted and value.key not in known for value in op.outputs):
                found.append(op)
                wanted.update(value.key for each in flattened([op]) for value in each.operands())
        return found[::-1]

    def pruned(self, known: Container[Hashable] = ()) -> Graph:
        """Return the graph with only the operators that its outputs depend on."""
        return replace(self, operators=self.needed_by(self.outputs, known))

    def rewritten(
        self,
        *,
        operators: Mapping[Operator, Sequence[Operator]] | None = None,
        values: Mapping[Hashable, Value] | None = None,
        tensors: Mapping[Hashable, Array] | None = None,
    ) -> Graph:
        """Return the graph with these changes. The inside of a branch or loop is left as it is.

        Args:
            operators: What takes an operator's place: none, one or several. To change a constant
                such as a reshape's sizes, give a copy of the operator with other `attributes`.
            values: What stands for a key wherever it occurs: another value, or the same key with
                another shape.
            tensors: New contents for stored tensors, whose values take their shapes.
        """
        operators, tensors = operators or {}, tensors or {}
        new = {key: Value(key, array.shape) for key, array in tensors.items()} | dict(values or {})

        def swapped(old: Iterable[Value]) -> list[Value]:
            return [new.get(value.key, value) for value in old]

        def relinked(op: Operator) -> Operator:
            inputs = {slot: swapped(old) for slot, old in op.inputs.items()}
            return replace(op, inputs=inputs, outputs=swapped(op.outputs))

        resized = {key: self.stored[key]._replace(shape=a.shape) for key, a in tensors.items()}
        return replace(
            self,
            operators=[relinked(op) for old in self.operators for op in operators.get(old, [old])],
            outputs=swapped(self.outputs),
            stored={**self.stored, **resized},
            tensors={**self.tensors, **tensors} if tensors else self.tensors,
        )

    @cached_property
    def _readers(self) -> dict[Hashable, list[tuple[str, Operator]]]:
        found = defaultdict(list)
        for op in self.all_operators:
            for slot in op.inputs:
                for key in op.keys(slot):
                    found[key].append((slot, op))
        return found

    @cached_property
    def _writers(self) -> dict[Hashable, Operator]:
        return {op.outputs[0].key: op for op in self.operators if op.outputs}

    @cached_property
    def _positions(self) -> dict[Operator, int]:
        return {op: index for index, op in enumerate(self.operators)}

    @cached_property
    def _writes_before(self) -> list[int]:
        """For each position, the number of earlier operators that write in place."""
        return [0, *accumulate(map(writes_in_place, self.operators))]
