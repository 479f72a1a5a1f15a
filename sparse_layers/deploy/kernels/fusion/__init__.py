"""The pass that rewrites a traced program to use the kernels' fused operators.

It reads the program, so it works whatever Python code built that. An eager model is not fused: one
example cannot show what else would read a layer's output on another input.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import paddle

from ...._paddle import rewriting
from ...._paddle.operators import is_value, key_of
from ..operators import LAYER
from .attention import fuse_attention
from .graph import Graph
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
    readers = rewriting.readers()
    readers.update(key_of(value) for value in paddle.utils.flatten(outputs) if is_value(value))
    graph = Graph(rewriting.open_operators(), readers)
    calls = fuse_steps(graph)
    dense = replace_reductions(graph, calls) | fuse_attention(graph) | replace_resizing(graph)
    # Our operators have no backward pass, and a larger model's other parts may still be trained.
    calls |= {op: dense[op] for op in graph.in_line_with(LAYER) & dense.keys()}
    replaced: dict[Hashable, Any] = {}
    for op in filter(calls.__contains__, graph.operators):
        kind, inputs, attributes = calls[op]
        inputs = {slot: _substituted(v, replaced) for slot, v in inputs.items()}
        replaced[op.outputs[0].key] = rewriting.replace(op, kind, inputs, attributes)
    outputs = _substituted(outputs, replaced)
    # In turn, since each may replace what an earlier one put in an output's place.
    for rewrite in (put_channels_first, widen_disputed, replace_leaky_relus, guard_inputs):
        outputs = _substituted(outputs, rewrite())
    # Once for each value, since Paddle saves a value that is returned twice as one output.
    aliases = {
        key_of(v): rewriting.as_output(v) for v in paddle.utils.flatten(outputs) if is_value(v)
    }
    return _substituted(outputs, aliases)


def _substituted(values: Any, replaced: Mapping[Hashable, Any]) -> Any:
    """Return the nested `values`, with each replaced one swapped for its replacement."""
    return paddle.utils.map_structure(
        lambda value: replaced.get(key_of(value), value) if is_value(value) else value, values
    )
