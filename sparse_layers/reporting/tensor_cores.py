"""What NVIDIA's sparse tensor cores ask of a weight, beyond 2:4."""

from __future__ import annotations

from ..patterns.layout import Layout

# cuSPARSELt needs both sides of the sparse matrix to be multiples of these.
_MULTIPLES = {"float16": 16, "bfloat16": 16, "int8": 32}


def dtypes_for(layout: Layout) -> tuple[str, ...]:
    """The dtypes in which a 2:4 weight of this shape can run on them."""
    _, outputs, inputs = layout.stack
    return tuple(name for name, step in _MULTIPLES.items() if outputs % step == inputs % step == 0)


def why_not(layout: Layout, dtype: str) -> str | None:
    """Say what keeps a 2:4 weight off them as it is stored, if anything does."""
    possible = dtypes_for(layout)
    if dtype in possible:
        return None
    if possible:
        return "needs " + " or ".join(name for name in possible if name != "bfloat16")
    _, outputs, inputs = layout.stack
    step = min(_MULTIPLES.values())
    odd = f"{inputs} inputs" if inputs % step else f"{outputs} outputs"
    return f"{odd}, not a multiple of {step}"
