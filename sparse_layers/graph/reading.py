"""Making a graph from a file, a live model or a static program, in either IR."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import paddle
from paddle import nn

from .._paddle import programs, runnable, saved, tracing
from .._paddle.operators import Operator, is_value, value_of
from . import screening
from .files import files_with_tensors, records_beside
from .graph import Graph, Input, Stored
from .meanings import MEANINGS

_DECLARATIONS = ("feed", "fetch", "parameter")


def parse_graph(file: Path) -> Graph:
    """Return the graph and the tensors of any saved program, as plain data that cannot run.

    No code of Paddle's reads the files. The values between its operators have no shapes.

    Raises:
        FileNotFoundError: If the weights are missing.
        ValueError: If a file is in another format, truncated or damaged, or the two do not match.
    """
    graph = _declared(map(_with_named_slots, saved.read_operators(file)), {})
    if not graph.stored:
        return graph
    # The weights file stores no names. Its tensors are in the sorted order of their names.
    names = sorted(map(str, graph.stored))
    files = files_with_tensors(file, names)
    arrays = [array for each in files for array, _ in saved.tensors_in(each)]
    shapes = [graph.stored[name].shape for name in names]
    if len(arrays) != len(names) or any(
        min(shape, default=0) >= 0 and prod(shape) != array.size
        for shape, array in zip(shapes, arrays)
    ):
        where = f'"{files[0]}"' if len(files) == 1 else f'a file beside "{file}"'
        raise ValueError(f"{where} is truncated, or holds the weights of another program")
    stored = dict(graph.stored)
    for key, record in records_beside(file).items():
        if key in stored and record:
            name = str(record.get("structured_name", key))
            stored[key] = Stored(name, stored[key].shape, trainable=not record.get("stop_gradient"))
    return replace(graph, stored=stored, tensors=dict(zip(names, arrays)))


def load_graph(file: Path) -> Graph:
    """Return the whole graph of a saved inference program, which `as_layer` can run.

    Raises:
        FileNotFoundError: If the weights are missing.
        ValueError: If the files are damaged, or `screening` refuses the program.
    """
    parsed = parse_graph(file)
    screening.check_operators(file, parsed)
    try:
        graph = _declared(runnable.read_operators(file), parsed.stored)
    except (ValueError, RuntimeError, LookupError, NotImplementedError) as error:
        raise ValueError(f'Paddle {paddle.__version__} cannot read "{file}": {error}') from error
    is_pir = file.suffix == saved.PIR
    graph = replace(graph, output_names=parsed.output_names, tensors=parsed.tensors, is_pir=is_pir)
    screening.check_graph(file, graph)
    return graph


def trace_graph(model: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
    """Return the graph of a call in the model's own mode, with any control flow, for analysis.

    Pass a copy, since tracing modifies the model. `tracing.saving.graph_of` gives a graph of a
    live model that can run.
    """
    program, outputs, tensors = tracing.traced_program(model, args, kwargs)
    stored = {key: Stored(tensor.name, tuple(tensor.shape)) for key, tensor in tensors.items()}
    return Graph(programs.operators(program), outputs=outputs, stored=stored, program=program)


def program_graph(program: Any, outputs: Any = ()) -> Graph:
    """Return the graph of a live static program, whose results are the nested `outputs`."""
    values = [value_of(live) for live in paddle.utils.flatten(outputs) if is_value(live)]
    return Graph(programs.operators(program), outputs=values, program=program)


def _declared(operators: Iterable[Operator], known: Mapping[Hashable, Stored]) -> Graph:
    """Return the graph of a file's operators, whose declarations add to the `known` tensors."""
    by_kind: dict[str, list[Operator]] = {kind: [] for kind in _DECLARATIONS}
    computing: list[Operator] = []
    for op in operators:
        by_kind.get(op.kind, computing).append(op)
    feeds, fetches = (
        sorted(by_kind[kind], key=lambda op: op.attributes.get("col", 0))
        for kind in ("feed", "fetch")
    )
    stored = dict(known)
    for op in by_kind["parameter"]:
        key, shape = op.outputs[0].key, op.outputs[0].shape
        stored[key] = stored.get(key, Stored(str(key), shape))._replace(**op.attributes)
    typed = ((op.outputs[0], op.attributes["dtype"]) for op in feeds)
    inputs = [Input(str(value.key), value.shape, dtype) for value, dtype in typed]
    outputs = [op.operands()[0] for op in fetches]
    names = [str(op.attributes.get("name") or value.key) for op, value in zip(fetches, outputs)]
    return Graph(computing, inputs, outputs, names, stored)


def _with_named_slots(op: Operator) -> Operator:
    """Return `op` with names for the first of its slots that have only positions."""
    slots = MEANINGS[op.kind].slots if op.kind in MEANINGS else "x y"
    names = {str(position): slot for position, slot in enumerate(slots.split())}
    return replace(op, inputs={names.get(slot, slot): v for slot, v in op.inputs.items()})
