"""A saved program without control flow as a list of nodes that can run, in either IR."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from . import old_ir, saved
from .operators import Operator, Value, in_block, key_of, pir
from .routines import LIST_PARTS, Unsupported, core, has_function, routine_of

# The operators that only connect others, by their names in `Operator.kind`.
_WIRING = ("feed", "fetch", "data", "parameter", "combine", "shadow_output")
# Named as if in place, but they leave their first input as it is.
_HARMLESS = ("batch_norm", "share_data")


class Input(NamedTuple):
    """An input of a program. A size of -1 may be anything."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class Stored(NamedTuple):
    """What a program says of a stored tensor. `trainable` is None if it does not say."""

    shape: tuple[int, ...]
    dtype: str
    trainable: bool | None


@dataclass(frozen=True, eq=False)
class Node:
    """An operator, and a function from the values that it reads to those that it writes.

    Attributes:
        run: None if Paddle has no function for the operator.
        results: The keys in `writes` by the lower-case name of their output slot.
    """

    operator: Operator
    run: Callable[..., list[Any]] | None
    reads: tuple[Hashable, ...]
    writes: tuple[Hashable, ...]
    results: Mapping[str, Sequence[Hashable]] = field(default_factory=dict)


@dataclass
class Graph:
    """A program in which each value is written once. An input or stored tensor's key is its name.

    Attributes:
        changed: The stored tensors that the program writes to.
    """

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    outputs: list[Hashable] = field(default_factory=list)
    stored: dict[str, Stored] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)


def reads_pir() -> bool:
    """Whether this Paddle can open a `.json` program."""
    return hasattr(core.libpaddle, "deserialize_pir_program")


def unknown_kinds(path: Path) -> set[str]:
    """Return the operators in a file that this Paddle lacks, which could crash its parser."""
    if path.suffix != saved.PIR:
        blocks = saved.proto.ProgramDesc.FromString(path.read_bytes()).blocks
        return {op.type for block in blocks for op in block.ops} - set(core.get_all_op_names())
    kinds = {operator.kind for operator in saved.read(path).operators} - {*_WIRING, "slice"}
    return {k for k in kinds if not (has_function(k) or hasattr(core.pir.ops, k) or k == "split")}


def read(path: Path) -> Graph:
    """Return the graph in a program's file."""
    return _from_pir(path) if path.suffix == saved.PIR else _from_old_ir(path.read_bytes())


def _from_old_ir(data: bytes) -> Graph:
    program, graph = old_ir.parse(data), Graph()
    block, versions = program.blocks[0], program.op_version_map
    variables = {variable.name: variable for variable in block.vars}
    current: dict[str, Hashable] = {}  # the latest value of each variable that has been written

    def value(name: str) -> Value:
        return Value(current.get(name, name), tuple(saved.tensor_type(variables[name]).dims))

    for name, variable in variables.items():
        if variable.persistable and saved.is_tensor(variable):
            graph.stored[name] = Stored(value(name).shape, saved.dtype_name(variable), None)
    feeds, fetches = {}, {}
    # A variable that is never read needs no output, and PIR has dropped many such outputs.
    last_read = {
        name: index for index, op in enumerate(block.ops) for name in old_ir.names_read(op)
    }
    for index, op in enumerate(block.ops):
        read, written = old_ir.names_read(op), old_ir.names_written(op)
        view = saved.old_ir_operator(op, value)
        if op.type == "feed":
            dtype = saved.dtype_name(variables[written[0]])
            feeds[view.attributes["col"]] = Input(written[0], value(written[0]).shape, dtype)
        elif op.type == "fetch":
            fetches[view.attributes["col"]] = value(read[0]).key
        else:
            reads = tuple(value(name).key for name in read)
            if view.kind == "batch_norm":  # whose statistics are outputs too, though unchanged
                written = [name if name not in graph.stored else "" for name in written]
            graph.changed.update(name for name in written if name in graph.stored and name in reads)
            wanted = [p for p, name in enumerate(written) if last_read.get(name, -1) > index]
            current |= {written[position]: (written[position], index) for position in wanted}
            writes = tuple(current[written[position]] for position in wanted)
            results = {
                slot.parameter.lower(): [(n, index) for n in slot.arguments] for slot in op.outputs
            }
            view = replace(view, outputs=saved.old_ir_operator(op, value).outputs)
            try:
                run = old_ir.old_operator(op, variables, wanted, versions) if wanted else None
            except Unsupported:
                run = None
            graph.nodes.append(Node(view, run, reads, writes, results))
    graph.inputs = [feeds[column] for column in sorted(feeds)]
    graph.outputs = [fetches[column] for column in sorted(fetches)]
    return graph


def _from_pir(path: Path) -> Graph:
    program, graph = pir.Program(), Graph()
    core.deserialize_pir_program(str(path), program)
    overwritten: dict[Hashable, Hashable] = {}
    fetches: dict[int, Hashable] = {}

    def key(live: Any) -> Hashable:
        source = live.get_defining_op()
        found = live.name if source.name() == "pd_op.feed" else key_of(live)
        while found in overwritten:
            found = overwritten[found]
        return found

    for view in in_block(program.global_block()):
        op = view.live
        if view.kind in ("parameter", "data", "feed"):
            _add_source(graph, op)
        elif view.kind in ("fetch", "shadow_output"):
            fetches[view.attributes.get("col", len(fetches))] = key(op.operand_source(0))
        elif view.kind not in _WIRING and op.name() not in LIST_PARTS:
            graph.nodes.append(_pir_node(view, key))
            if view.overwrites and view.kind not in _HARMLESS:
                target = key(op.operand_source(1 if view.kind == "where" else 0))
                overwritten[target] = view.outputs[0].key
                graph.changed.update({str(target)} & graph.stored.keys())
    graph.outputs = [fetches[column] for column in sorted(fetches)]
    return graph


def _add_source(graph: Graph, op: Any) -> None:
    """Add the input or the stored tensor that a PIR operator stands for."""
    found, result = op.attrs(), op.result(0)
    name = found.get("parameter_name") or found["name"]
    shape, dtype = tuple(result.shape), result.dtype.name.lower()
    if op.name() == "builtin.parameter" or found.get("persistable") == [True]:
        graph.stored[name] = Stored(shape, dtype, next(iter(found.get("trainable", ())), None))
    else:
        graph.inputs.append(Input(name, shape, dtype))


def _pir_node(view: Operator, key: Callable[[Any], Hashable]) -> Node:
    """Return the node for a live PIR operator. It holds nothing of Paddle's program."""
    op = view.live
    names = op.get_output_names() if op.name().startswith("pd_op.") else []
    outputs = {name: list(_tensors_of(result)) for name, result in zip(names, op.results())}
    used = [value for values in outputs.values() for value in values if not value.use_empty()]
    try:
        run, reads = routine_of([op], used) if names else (None, [])
    except Unsupported:
        run, reads = None, [value.live for value in view.operands()]
    inputs = {
        slot: [Value(key(value.live), value.shape) for value in values]
        for slot, values in view.inputs.items()
    }
    written = [replace(value, live=None) for value in view.outputs]
    results = {name: [value.id for value in values] for name, values in outputs.items()}
    plain = replace(view, inputs=inputs, outputs=written, live=None)
    return Node(plain, run, tuple(map(key, reads)), tuple(value.id for value in used), results)


def _tensors_of(result: Any) -> Iterator[Any]:
    """Yield a result, or for a list the tensors that are taken from it."""
    if result.initialized():
        users = result.all_used_ops()
        if not users or any(user.name() not in LIST_PARTS for user in users):
            yield result
        yield from (part for user in users if user.name() in LIST_PARTS for part in user.results())
