"""The pass that rewrites a traced program to use the kernels' fused operators.

It reads the program, so it works whatever Python code built that. An eager model is not fused: one
example cannot show what else would read a layer's output on another input.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import paddle
from paddle import static

from ...._paddle import rewriting
from ...._paddle.operators import Operator, is_value, key_of
from ....graph.graph import Graph
from ....graph.meanings import is_known
from ....graph.reading import program_graph
from ..operators import LAYER, Call
from .attention import fuse_attention
from .chains import join_chains
from .onednn import (
    guard_inputs,
    put_channels_first,
    replace_leaky_relus,
    replace_resizing,
    widen_disputed,
)
from .reductions import replace_reductions
from .steps import fuse_steps


def fuse(outputs: Any) -> Any:
    """Rewrite the program that is being traced, and return its nested `outputs` as they now are.

    The operators that were fused stay until the program is pruned, as `paddle.jit.save` does.
    """
    program = static.default_main_program()
    graph = _without_unknown_kinds(program_graph(program, outputs))
    calls = fuse_steps(graph)
    dense = replace_reductions(graph, calls) | fuse_attention(graph) | replace_resizing(graph)
    # Our operators have no backward pass, and a larger model's other parts may still be trained.
    calls |= {op: dense[op] for op in _in_line_with_kernels(graph) & dense.keys()}
    outputs = _replace({op: calls[op] for op in graph.operators if op in calls}, outputs)
    outputs = _replace(join_chains(program_graph(program, outputs)), outputs)
    # In turn, since each may replace what an earlier one put in an output's place.
    for rewrite in (put_channels_first, widen_disputed, replace_leaky_relus):
        outputs = _substituted(outputs, rewrite(program_graph(program)))
    outputs = _substituted(outputs, guard_inputs(program_graph(program, outputs)))
    # Once for each value, since Paddle saves a value that is returned twice as one output.
    aliases = {
        key_of(v): rewriting.as_output(v) for v in paddle.utils.flatten(outputs) if is_value(v)
    }
    return _substituted(outputs, aliases)


def _replace(calls: Mapping[Operator, Call], outputs: Any) -> Any:
    """Replace these operators in order, and return the nested `outputs` as they then are."""
    replaced: dict[Hashable, Any] = {}
    for op, (kind, inputs, attributes) in calls.items():
        inputs = {slot: _substituted(v, replaced) for slot, v in inputs.items()}
        replaced[op.outputs[0].key] = rewriting.replace(op, kind, inputs, attributes)
    return _substituted(outputs, replaced)


def _without_unknown_kinds(graph: Graph) -> Graph:
    """Return the graph with the kind "unknown" for each operator that no fusion may match."""
    unknown = (op for op in graph.operators if op.kind != LAYER and not is_known(op))
    return graph.rewritten(operators={op: [replace(op, kind="unknown")] for op in unknown})


def _in_line_with_kernels(graph: Graph) -> set[Operator]:
    """Return the operators before and after the packed layers, up to a `detach` after them."""
    found = set(graph.needed_by(op.outputs[0] for op in graph.operators if op.kind == LAYER))
    reached: set[Hashable] = set()
    for op in graph.operators:
        follows = any(value.key in reached for value in op.operands())
        if op.kind == LAYER or (follows and op.kind != "share_data"):
            found.add(op)
            reached.update(value.key for value in op.outputs)
    return found


def _substituted(values: Any, replaced: Mapping[Hashable, Any]) -> Any:
    """Return the nested `values`, with each replaced one swapped for its replacement."""
    return paddle.utils.map_structure(
        lambda value: replaced.get(key_of(value), value) if is_value(value) else value, values
    )
