"""A static program's weights and their reduction axes, found by the operators that use them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._paddle import programs
from ..graph.reading import program_graph
from ..graph.weights import ProgramWeight, weights_of
from ..model.layer_types import TIED
from ..model.selectors import covers
from ..patterns.layout import Layout
from . import registry
from .registry import is_mask_key, mask_key


@dataclass(frozen=True)
class StaticParameter:
    """A static program's parameter that has two or more axes, or was added as supported."""

    variable: Any
    layout: Layout | None  # None if ASP does not prune the parameter
    reason: str | None  # why the parameter stays dense, if that needs a warning
    function: registry.PruningFunction | None
    masters: list[str]  # names of the float32 master copies
    escapes: bool  # whether the program updates the parameter and does not mask it afterwards


def static_parameters(program: Any) -> dict[str, StaticParameter]:
    """Describe, by name, each parameter of a program that ASP might prune. Masks are left out."""
    graph, parameters = program_graph(program), programs.parameters(program)
    weights = weights_of(graph, {name: variable.shape for name, variable in parameters.items()})
    masters = defaultdict(list)
    trainable = {name for name, variable in parameters.items() if programs.is_trainable(variable)}
    unmasked: set[Hashable] = set()
    for operator in graph.all_operators:
        for key in operator.keys("x"):
            if operator.keys("y") == [mask_key(str(key))]:
                unmasked.discard(key)
        for key in operator.keys("param"):
            # A pass may have fused the parameters into one buffer.
            unmasked |= {key} if key in parameters else trainable
        for name, master in zip(operator.keys("param"), operator.keys("master_param")):
            masters[name].append(str(master))
    found = {}
    for name, variable in parameters.items():
        weight, added = weights[name], registry.added_name(variable)
        if not is_mask_key(name) and (added or len(weight.shape) > 1):
            layout, reason = _layout_or_reason(weight, bool(added))
            function = registry.pruning_function(added)
            escapes = name in unmasked
            found[name] = StaticParameter(
                variable, layout, reason, function, masters[name], escapes
            )
    return found


def has_updates(program: Any) -> bool:
    """Whether a program contains an optimizer operator that updates parameters."""
    return any("param" in operator.inputs for operator in program_graph(program).all_operators)


def program_using(variables: Sequence[Any]) -> Any:
    """Return the program whose operators read a static layer's parameters.

    The program that owns the parameters is tried first. Among the others, a training program wins.
    """
    owner, names = programs.program_of(variables[0]), {variable.name for variable in variables}

    def reads_parameters(program: Any) -> bool:
        return any(map(program_graph(program).reads, names))

    if reads_parameters(owner):
        return owner
    return max(filter(reads_parameters, programs.live_programs()), key=has_updates, default=owner)


def excluded_in(
    program: Any, structured: Mapping[str, str], names: Sequence[str]
) -> dict[str, set[str]]:
    """Map each excluded name to the names of the program's parameters that it selects.

    `structured` maps a layer's structured parameter names to the generated names.
    """
    parameters = programs.parameters(program)
    return {
        name: {p for p in parameters if registry.names_parameter(name, p)}
        | {p for key, p in structured.items() if covers(name, key)}
        for name in names
    }


def _layout_or_reason(weight: ProgramWeight, added: bool) -> tuple[Layout | None, str | None]:
    """Return `(layout, None)` for a weight that ASP prunes, and `(None, reason)` for any other.

    The reason is None if skipping the weight needs no warning.
    """
    layouts, is_kernel_2d = weight.layouts, len(weight.shape) == 4
    if len(layouts) > 1:
        return None, "used by operators that reduce over different axes"
    if added:
        return next(iter(layouts), None) or registry.assumed_layout(weight.shape), None
    if weight.is_looked_up:
        return None, TIED if layouts else None
    if any(use.groups is None or (is_kernel_2d and not use.transposed) for use in weight.uses):
        return layouts[0], None
    return None, "not used by a matrix product or conv2d; add_supported_layer adds it"
