"""A static program's weights and their reduction axes, found by the operators that use them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from .._paddle import programs
from .._paddle.programs import Operator
from ..layout import Layout
from . import registry
from .registry import is_mask_key, mask_key

# For each product, its two factors: the slot, and the attributes that may transpose it.
_X, _Y = ("x", ("transpose_x", "trans_x")), ("y", ("transpose_y", "trans_y"))
_PRODUCTS = {
    **dict.fromkeys(["matmul", "matmul_v2", "mul", "addmm"], (_X, _Y)),
    **dict.fromkeys(["fused_gemm_epilogue", "gemm_epilogue"], (_X, _Y)),
    "fc": (("input", ()), ("w", ())),
    "linear_v2": (("input", ()), ("weight", ("transpose_weight",))),
}
_CONVOLUTIONS = ("conv2d", "depthwise_conv2d", "conv3d")
_LOOKUPS = ("embedding", "c_embedding", "lookup_table", "lookup_table_v2")
# Operators that hand a weight on with its values in place, as AMP's casts do.
_COPIES = ("cast", "assign", "share_data")
_TRANSPOSES = ("transpose", "transpose2")


@dataclass(frozen=True)
class ProgramWeight:
    """A parameter that is a matrix, or that `add_supported_layer` covers."""

    variable: Any
    layout: Layout | None  # None if ASP does not prune it
    reason: str | None  # why not, if the user may have expected otherwise
    function: registry.PruningFunction | None
    masters: list[str]
    escapes: bool  # whether the program updates it with no masking afterwards


@dataclass(frozen=True)
class _Use:
    layout: Layout | None  # None for an embedding's lookup
    by_default: bool  # whether ASP prunes it without `add_supported_layer`


def weights_of(program: Any) -> dict[str, ProgramWeight]:
    operators, parameters = programs.operators(program), programs.parameters(program)
    readers, masters = defaultdict(list), defaultdict(list)
    trainable = {name for name, variable in parameters.items() if programs.is_trainable(variable)}
    escaping: set[Hashable] = set()
    for operator in operators:
        for slot, keys in operator.inputs.items():
            for key in keys:
                readers[key].append((slot, operator))
        for key in operator.inputs.get("x", ()):
            if operator.inputs.get("y") == [mask_key(str(key))]:
                escaping.discard(key)
        for key in operator.inputs.get("param", ()):
            # A pass may have fused the parameters into one buffer.
            escaping |= {key} if key in parameters else trainable
        copies = operator.inputs.get("master_param") or operator.inputs.get("masterparam", [])
        for name, master in zip(operator.inputs.get("param", ()), copies):
            masters[name].append(str(master))
    found = {}
    for name, variable in parameters.items():
        shape, added = tuple(variable.shape), registry.added_name(variable)
        if not is_mask_key(name) and (added or len(shape) > 1):
            uses = list(_uses((name,), shape, tuple(range(len(shape))), readers))
            layout, reason = _decide(uses, shape, bool(added))
            function = registry.pruning_function(added)
            escapes = name in escaping
            found[name] = ProgramWeight(variable, layout, reason, function, masters[name], escapes)
    return found


def has_updates(program: Any) -> bool:
    return any(operator.inputs.get("param") for operator in programs.operators(program))


def program_using(variables: Sequence[Any]) -> Any:
    """The program that runs a static layer's parameters; one that trains them, if any does."""
    home, names = programs.program_of(variables[0]), {variable.name for variable in variables}

    def uses_them(program: Any) -> bool:
        inputs = (keys for op in programs.operators(program) for keys in op.inputs.values())
        return any(not names.isdisjoint(keys) for keys in inputs)

    if uses_them(home):
        return home
    return max(filter(uses_them, programs.live_programs()), key=has_updates, default=home)


def excluded_in(
    program: Any, structured: Mapping[str, str], names: Sequence[str]
) -> dict[str, set[str]]:
    """The parameters that each excluded name picks. `structured` maps a layer's keys to names."""
    parameters = programs.parameters(program)
    return {
        name: {p for p in parameters if registry.names_parameter(name, p)}
        | {p for key, p in structured.items() if fnmatchcase(f"{key}.", f"{name}.*")}
        for name in names
    }


def _decide(
    uses: list[_Use], shape: Sequence[int], added: bool
) -> tuple[Layout | None, str | None]:
    layouts = {use.layout for use in uses if use.layout}
    if len(layouts) > 1:
        return None, "used by operators that reduce over different axes"
    if added:
        return next(iter(layouts), None) or registry.assumed_layout(shape), None
    if any(use.layout is None for use in uses):
        return None, "tied to an embedding" if layouts else None
    if any(use.by_default for use in uses):
        return layouts.pop(), None
    return None, "not used by a matrix product or conv2d; add_supported_layer adds it"


def _uses(
    path: tuple[Hashable, ...],
    shape: tuple[int, ...],
    axes: tuple[int, ...],
    readers: Mapping[Hashable, list[tuple[str, Operator]]],
) -> Iterator[_Use]:
    """The uses of the last value on a path of copies, which has a weight's axes in this order."""
    for slot, operator in readers.get(path[-1], ()):
        kind, attributes, result = operator.kind, operator.attributes, operator.first_output
        if kind in _COPIES + _TRANSPOSES and slot == "x":
            order = attributes.get("perm", attributes.get("axis")) or range(len(axes))
            # In the old IR a copy may write back to its source.
            if result not in path:
                moved = tuple(axes[axis] for axis in order)
                yield from _uses((*path, result), shape, moved, readers)
        elif kind in _PRODUCTS and len(shape) > 1:
            for is_right, (name, flags) in enumerate(_PRODUCTS[kind]):
                if slot == name:
                    transposed = any(attributes.get(flag) for flag in flags)
                    axis = axes[-2 if bool(is_right) != transposed else -1]
                    yield _Use(Layout.along(shape, axis), True)
        elif kind.removesuffix("_transpose") in _CONVOLUTIONS and slot == "filter":
            if axes == tuple(sorted(axes)):
                transposed = kind not in _CONVOLUTIONS
                layout = Layout.convolution(shape, attributes["groups"], transposed=transposed)
                yield _Use(layout, len(shape) == 4 and not transposed)
        elif kind in _LOOKUPS:
            yield _Use(None, False)
