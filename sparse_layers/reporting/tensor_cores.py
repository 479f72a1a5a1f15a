"""What NVIDIA's sparse tensor cores require of a weight, besides 2:4 sparsity."""

from __future__ import annotations

from ..patterns.layout import Layout

# cuSPARSELt needs both sides of the sparse matrix to be multiples of these.
_MULTIPLES = {"float16": 16, "bfloat16": 16, "int8": 32}


def dtypes_for(layout: Layout) -> tuple[str, ...]:
    """Return the dtypes in which a 2:4 weight of this shape can run on sparse tensor cores."""
    _, outputs, inputs = layout.stack
    return tuple(name for name, step in _MULTIPLES.items() if outputs % step == inputs % step == 0)


def why_not(layout: Layout, dtype: str) -> str | None:
    """Return why a 2:4 weight of this shape and dtype cannot use sparse tensor cores, or None."""
    possible = dtypes_for(layout)
    if dtype in possible:
        return None
    if possible:
        return "needs " + " or ".join(name for name in possible if name != "bfloat16")
    _, outputs, inputs = layout.stack
    step = min(_MULTIPLES.values())
    misaligned = f"{inputs} inputs" if inputs % step else f"{outputs} outputs"
    return f"{misaligned}, not a multiple of {step}"
