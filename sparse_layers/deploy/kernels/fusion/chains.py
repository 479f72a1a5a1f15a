"""Joining the kernels' operators into chains, which keep the values between them in the cache."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from ...._paddle import rewriting
from ...._paddle.operators import Operator, Value
from ....graph.graph import Graph
from ....graph.meanings import operand
from .. import operators
from ..operators import ATTENTION, LAYER, LAYER_NORM, OPERAND, POOL, Call, Link
from .matching import kernel_inputs

_SELF_ATTENTION = "attention on tokens"
_KINDS = (LAYER, POOL, LAYER_NORM, _SELF_ATTENTION)  # in the chain operator's numbering
_TOKENS_FIRST = [0, 2, 1, 3] * 4
_FACTORS_OF_STEP = {"add": 1, "multiply": 1, "standardize": 2}


def join_chains(graph: Graph) -> dict[Operator, Call]:
    """Return the call that replaces the last operator of each chain of two or more, in order."""
    graph = _with_self_attention(graph)
    needed, chains = graph.pruned(), []
    left = [op for op in needed.operators if _works_on(op)]
    while left:
        links = _chain_up_to(left, needed, graph)
        left = [op for op in left if op not in links]
        if len(links) > 1 and any(op.kind == LAYER for op in links):
            chains.append(links)
    return {links[-1]: _Arguments.call_for(links) for links in reversed(chains)}


def _with_self_attention(graph: Graph) -> Graph:
    """Return the graph with one operator for each attention and the reshapes around it."""
    needed, changes = graph.pruned(), dict[Operator, list[Operator]]()
    for op in needed.operators:
        if op.kind != ATTENTION or list(op.attributes["axes"]) != _TOKENS_FIRST:
            continue
        heads, mask, after = kernel_inputs(op)[:3], kernel_inputs(op)[3:], needed.only_reader(op)
        before = [one for value in heads if (one := needed.only_writer(value, "reshape"))]
        if (
            len(before) < 3
            or not after
            or not all(_splits_or_joins_heads(r, graph) for r in (*before, after))
        ):
            continue
        counts = {value.shape[2] for value in heads}
        if len(counts) == 1 and graph.can_merge(*before, op, after):
            inputs = {"x": [*(operand(reshape, "x") for reshape in before), *mask]}
            found = {"scale": op.attributes["scale"], "heads": counts.pop()}
            changes |= {merged: [] for merged in (*before, op)}
            changes[after] = [replace(after, kind=_SELF_ATTENTION, inputs=inputs, attributes=found)]
    return graph.rewritten(operators=changes)


def _splits_or_joins_heads(op: Operator, graph: Graph) -> bool:
    """Whether `op` reshapes [batch, tokens, width] to [batch, tokens, heads, size], or back."""
    if op.kind != "reshape" or op.overwrites:
        return False
    tokens, heads = sorted((operand(op, "x").shape, op.outputs[0].shape), key=len)
    if (len(tokens), len(heads)) != (3, 4) or min(heads[2:]) < 1 or tokens[2] != prod(heads[2:]):
        return False
    # If either of the first two axes keeps its size, both do.
    given = graph.writer(operand(op, "shape")) if "shape" in op.inputs else None
    is_constant = given and given.kind == "full_int_array"
    sizes = given.attributes["value"] if given and is_constant else op.attributes.get("shape", ())
    is_copied = 0 in list(sizes)[:2]
    return is_copied or any(size == other > 0 for size, other in zip(tokens[:2], heads))


def _works_on(op: Operator) -> str | None:
    """Return "tokens" or "images" for an operator that a chain of those can hold."""
    if op.kind not in _KINDS:
        return None
    if not op.attributes.get("window"):
        return None if op.kind == POOL else "tokens"
    return None if op.attributes.get("channels_last") else "images"


def _sources(op: Operator) -> list[Value]:
    return kernel_inputs(op)[: 3 if op.kind == _SELF_ATTENTION else 1]


def _chain_up_to(candidates: Sequence[Operator], needed: Graph, graph: Graph) -> list[Operator]:
    """Return the longest chain that ends in the last candidate.

    Only the chain reads its inner values, and its layers have one source outside it.
    """
    last = candidates[-1]
    members, longest = [last], 1
    outside = {value.key for value in _sources(last)}
    for op in reversed(candidates[:-1]):
        key = op.outputs[0].key
        reads = sum(
            _reads_in_chain(by, key) for by in {r for _, r in needed.readers(key)} if by in members
        )
        if reads == needed.reads(key) and _works_on(op) == _works_on(last):
            if not graph.can_merge(op, last):
                break
            members.append(op)
            outside = outside - {key} | {value.key for value in _sources(op)}
            longest = len(members) if len(outside) == 1 else longest
    return members[:longest][::-1]


def _reads_in_chain(op: Operator, key: Hashable) -> int:
    """Count the reads of a value that need no tensor: as a source, or as a residual."""
    return sum(value.key == key for value in (*_sources(op), *_split_steps(op)[1]))


def _split_steps(op: Operator) -> tuple[list[Value], list[Value]]:
    """Return the factors of a layer's steps, and a list with their residual if they have one."""
    rest, words = kernel_inputs(op)[2:], op.attributes.get("steps", "").split()
    if "residual" not in words:
        return rest, []
    at = sum(_FACTORS_OF_STEP.get(word, 0) for word in words[: words.index("residual")])
    return rest[:at] + rest[at + 1 :], [rest[at]]


@dataclass
class _Arguments:
    """The arguments of the chain operator, as far as its layers have been added."""

    places: dict[Hashable, int]
    links: list[Link] = field(default_factory=list)
    operands: list[Value] = field(default_factory=list)
    factors: list[Value] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)

    @classmethod
    def call_for(cls, ops: Sequence[Operator]) -> Call:
        x = _sources(ops[0])[0]
        found = cls({x.key: operators.CHAIN_INPUT})
        for op in ops:
            found.links.append(found.link_for(op))
            found.places[op.outputs[0].key] = len(found.links) - 1
        table = rewriting.concatenated(found.factors, ops[-1])
        lengths = [prod(factor.shape) for factor in found.factors]
        operands = [value.live for value in found.operands]
        return operators.chain(x.live, found.links, operands, table, lengths, found.numbers)

    def link_for(self, op: Operator) -> Link:
        """Take the operands, factors and numbers of `op`, and return its link."""
        inputs, found = kernel_inputs(op), op.attributes
        link = Link(_KINDS.index(op.kind), self.places[inputs[0].key])
        if op.kind == POOL:
            return link._replace(window=found["window"])
        if op.kind == LAYER_NORM:
            self.factors += inputs[1:]
            self.numbers.append(found["epsilon"])
            return link
        if op.kind == _SELF_ATTENTION:
            self.operands += inputs[3:]
            self.numbers.append(found["scale"])
            keys, values = (self.places[value.key] for value in inputs[1:3])
            sizes = found["heads"], op.outputs[0].shape[2]
            return Link(*link[:2], keys, values, *sizes, steps="mask" * len(inputs[3:]))
        factors, residuals = _split_steps(op)
        self.operands += [inputs[1], *(v for v in residuals if v.key not in self.places)]
        self.factors += factors
        self.numbers += found["numbers"]
        second = self.places.get(residuals[0].key, OPERAND) if residuals else OPERAND
        settings = {name: found[name] for name in ("inputs", "outputs", "window", "steps")}
        return link._replace(second=second, **settings)
