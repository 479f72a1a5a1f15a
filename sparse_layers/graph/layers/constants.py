"""The values of a program that do not depend on its inputs."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum

import paddle
from paddle import Tensor

from ... import _paddle
from ..._paddle.operators import Unsupported
from ..._utils.tensors import FLOAT_DTYPES
from ..graph import Graph
from .calls import function_for

_RANDOM = re.compile(
    "rand|uniform|gauss|bernoulli|nomial|poisson|exponential|dirichlet|gumbel|gamma$|sampling"
    "|shuffle_batch|seed|dropout|rrelu"
)
_WEIGHT_NAME = re.compile(r"(^|[._])(weights?|w|kernel)($|_)")
_BUFFER_NAME = re.compile(r"(eager_tmp|generated_tensor|_generated_var|assign|fill_constant)_\d")
_SECOND_USE = re.compile(r"_\d+(?=\.weight$)")
_SIZES = 8  # up to so many integers are sizes or axes, from which Paddle infers shapes
_LARGEST_EXPANSION = 2**20  # values


class Role(IntEnum):
    """What a constant was in the model. A computed one takes the highest role of its sources."""

    BUFFER = 0
    FROZEN = 1
    TRAINABLE = 2


@dataclass(frozen=True, eq=False)
class Constant:
    """A value that is known when the program is loaded.

    Attributes:
        name: The state-dict key or the stored name of the tensor that it comes from.
        is_stored: Whether the model keeps the value. If not, it runs the operators that give it.
        role_is_known: Whether the files say that it is trainable, or that it is not.
    """

    value: Tensor
    name: str
    role: Role
    is_stored: bool = True
    role_is_known: bool = True


def constants_of(graph: Graph) -> dict[Hashable, Constant]:
    """Return the stored tensors, and the results of each operator that reads only constants."""
    constants = _stored_constants(graph)
    for op in graph.operators:
        keys = [value.key for value in op.operands()]
        if not all(key in constants for key in keys) or _RANDOM.search(op.kind):
            continue
        try:
            function = function_for(op)
        except Unsupported:
            continue
        with paddle.no_grad():
            results = function(*(constants[key].value for key in keys))
        if all(map(_paddle.is_eager, results)):
            sources = [constants[key] for key in dict.fromkeys(keys)]
            for output, result in zip(op.outputs, results):
                constants[output.key] = _computed(result, op.kind, sources)
    return constants


def _stored_constants(graph: Graph) -> dict[Hashable, Constant]:
    constants: dict[Hashable, Constant] = {}
    for stored, array in graph.tensors.items():
        name, trainable = graph.stored[stored].name, graph.stored[stored].trainable
        if _SECOND_USE.sub("", name) == stored:  # a shared weight is noted under its last key
            name = stored
        value = paddle.to_tensor(array.copy())  # not a view of the file, which may be replaced
        if value.dtype not in FLOAT_DTYPES or (trainable is None and _BUFFER_NAME.match(name)):
            role = Role.BUFFER
        elif trainable is False:
            role = Role.FROZEN if _WEIGHT_NAME.search(name) else Role.BUFFER
        else:
            role = Role.TRAINABLE
        constants[stored] = Constant(value, name, role, role_is_known=trainable is not None)
    return constants


def _computed(value: Tensor, kind: str, sources: list[Constant]) -> Constant:
    """Return the constant for a result of an operator."""
    size, is_float = _size(value), value.dtype in FLOAT_DTYPES
    if not any(source.is_stored for source in sources) and (size <= _SIZES or not sources):
        # A filled tensor takes no room as an operator, and a written-out one is slow as one.
        is_stored = kind == "assign_value" and size > _SIZES
    else:
        is_stored = size <= max(_LARGEST_EXPANSION, sum(_size(s.value) for s in sources))
    if not sources:
        return Constant(value, "constant", Role.BUFFER, is_stored)
    main = max(sources, key=lambda source: (source.role, _size(source.value)))
    role = main.role if is_float else Role.BUFFER
    return Constant(value, main.name, role, is_stored, main.role_is_known)


def _size(value: Tensor) -> int:
    return int(value.size)
