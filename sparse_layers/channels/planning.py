"""Fitting a plan's `Channels` patterns to the groups of a traced model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor, nn

from .._paddle.operators import Value
from .._utils.arrays import Array
from ..graph.meanings import Family, family_of, main_input
from ..model.copies import unwrapped
from ..model.plan import Plan, nothing_to_prune
from ..model.weights import Weight
from ..patterns import Channels, Pattern
from ..patterns.channel_groups import ChannelGroup, InputChannels
from ..tracing.examples import trace_example
from .scales import scales_before
from .sizes import multiply_adds_of
from .units import Reader, Units

_RELABELLINGS = (Family.COPY, Family.CAST, Family.TRANSPOSE)


class Product(NamedTuple):
    """A weight's multiply-adds, and the unit of each place on those of its axes that have any.

    Attributes:
        inputs, outputs: Those axes, if the weight is one matrix or an ungrouped kernel.
    """

    multiply_adds: int
    axes: list[Array]
    inputs: Array | None = None
    outputs: Array | None = None


@dataclass(frozen=True)
class TracedChannels:
    """The graph that a plan was fitted to.

    Attributes:
        readers: The products that read each planned weight.
        members: The units of each group that the plan prunes.
        products: The part that each weight has in the graph, be it planned or not.
    """

    units: Units
    readers: Mapping[Weight, list[Reader]]
    members: Mapping[ChannelGroup, Array]
    products: Mapping[Weight, Product]
    example: Any


def plan_channels(
    model: nn.Layer, plan: Plan, example: Any, with_scales: bool = True
) -> TracedChannels | None:
    """Give each weight under `Channels` a layout with its groups, or leave it dense.

    A group is pruned if all the layers that read it have one pattern, and none of its layers is
    excluded. Returns None if the plan has no such pattern.

    Args:
        with_scales: Whether the ranking allows for the sizes of the channels.

    Raises:
        ValueError: If there is no example, the model cannot be traced, or nothing can be pruned.
    """
    if not plan.has_channels():
        return None
    planner = _Planner(unwrapped(model), plan, Units(trace_example(model, example)))
    members = planner.apply(with_scales)
    readers = {weight: planner.readers[weight] for weight in plan.layouts}
    return TracedChannels(planner.units, readers, members, planner.products(), example)


class _Planner:
    def __init__(self, model: nn.Layer, plan: Plan, units: Units) -> None:
        self.plan, self.units, self._state = plan, units, model.state_dict(use_hook=False)
        self._weights = {id(weight.tensor): weight for weight in (*plan.weights(), *plan.dense)}
        # Equal uniform patterns act as one, whichever keys of a mapping gave them.
        self._rules: dict[Weight, tuple[Channels, int]] = {
            weight: (pattern, index if pattern.allocation == "global" else -1)
            for index, (pattern, weights) in enumerate(plan.groups)
            if isinstance(pattern, Channels)
            for weight in weights
        }
        self.readers: dict[Weight, list[Reader]] = defaultdict(list)
        self._group_of = np.full(units.count + 1, -1)  # the last is for the places that must stay
        for index, group in enumerate(units.groups):
            self._group_of[group.units] = index
        self._obstacles = self._find_obstacles()

    def apply(self, with_scales: bool) -> dict[ChannelGroup, Array]:
        """Change the plan, and return the units of each group that it prunes."""
        costs = self._costs()
        groups = {
            index: ChannelGroup(len(group.units), group.width, float(costs[group.units].mean()))
            for index, group in enumerate(self.units.groups)
            if index not in self._obstacles
        }
        planned: dict[tuple[Channels, int], list[Weight]] = defaultdict(list)
        for weight, rule in self._rules.items():
            if isinstance(found := self._inputs_of(weight, groups, with_scales), str):
                self.plan.dense[weight] = found
            else:
                self.plan.layouts[weight] = replace(self.plan.layout_of(weight), channels=found)
                planned[rule].append(weight)
        if not planned:
            reasons = {weight: self.plan.dense[weight] for weight in self._rules}
            raise ValueError(
                f"{nothing_to_prune(reasons)}\nChannels masks the inputs of layers, so select the "
                "layers that read the channels, and not only those that make them"
            )
        others = [pair for pair in self.plan.groups if not isinstance(pair[0], Channels)]
        own: list[tuple[Pattern, list[Weight]]] = [(rule[0], ws) for rule, ws in planned.items()]
        self.plan.groups = [*own, *others]
        return {group: self.units.groups[index].units for index, group in groups.items()}

    def products(self) -> dict[Weight, Product]:
        found = {}
        for key, work in multiply_adds_of(self.units).items():
            if weight := self._weights.get(id(self._tensor_of(key))):
                axes = self.units.axes_of(key)
                found[weight] = Product(work, list(axes.values()))
                for reader in (r for r in self.readers[weight] if r.weight.key == key):
                    inputs = axes.get(reader.weight_axis)
                    outputs = next((axes[a] for a in axes if a != reader.weight_axis), None)
                    found[weight] = found[weight]._replace(inputs=inputs, outputs=outputs)
        return found

    def _find_obstacles(self) -> dict[int, str]:
        """Return why each group that must stay whole does so, and note each weight's readers."""
        obstacles, rules = dict[int, str](), dict[int, tuple[Channels, int]]()
        for reader in self.units.readers:
            weight = self._maskable_weight(reader)
            groups = self._groups_on(reader.x, reader.x_axis)
            if weight is None:
                name = self.units.probe.constants[reader.weight.key].name
                obstacles |= dict.fromkeys(groups, f'"{name}" reads them too, and takes no mask')
                continue
            self.readers[weight].append(reader)
            for group in groups:
                if weight not in self._rules:
                    why = self.plan.dense.get(weight, "it has another pattern")
                    obstacles[group] = f"{weight.main_use.owner} reads them too ({why})"
                elif rules.setdefault(group, self._rules[weight]) != self._rules[weight]:
                    obstacles[group] = "layers with different patterns read them"
        for key in self.units.probe.constants:
            if (weight := self._weights.get(id(self._tensor_of(key)))) in self.plan.excluded:
                value = Value(key, self.units.probe.shapes[key])
                for axis in range(len(value.shape)):
                    why = f"{weight.main_use.owner} has them too, and is excluded"
                    obstacles |= dict.fromkeys(self._groups_on(value, axis), why)
        for index, (pattern, _) in rules.items():
            members, width = self.units.groups[index]
            if not pattern.counts_for(ChannelGroup(len(members), width))[1:]:
                obstacles.setdefault(index, f"too few go together for multiple={pattern.multiple}")
        return obstacles

    def _inputs_of(
        self, weight: Weight, groups: Mapping[int, ChannelGroup], with_scales: bool
    ) -> InputChannels | str:
        """Return the groups of a weight's inputs, or why it gets no mask."""
        layout = self.plan.layout_of(weight)
        if not self.readers[weight]:
            is_grouped = layout.split[0] > 1
            return "it loses whole groups" if is_grouped else "it does not run in eval mode"
        reader = self.readers[weight][0]
        units, columns = self.units.on(reader.x, reader.x_axis), {}
        if units is None:
            return f"its inputs stay whole: {self.units.why_whole(reader.x, reader.x_axis)}"
        touched = self._groups_on(reader.x, reader.x_axis)
        for index in (index for index in touched if index in groups):
            places = np.flatnonzero(self._group_of[units] == index)
            by_unit = places[np.argsort(units[places], kind="stable")]
            columns[groups[index]] = by_unit.reshape(groups[index].size, -1)
        if not columns:
            return f"its inputs stay whole: {self._obstacles[touched[0]]}"
        paths = scales_before(self.units, reader, self._tensor_of) if with_scales else ()
        return InputChannels(len(units), columns, list(paths))

    def _costs(self) -> Array:
        """Return the multiply-adds that each unit takes part in."""
        costs = np.zeros(self.units.count + 1)
        for key, work in multiply_adds_of(self.units).items():
            for own in self.units.axes_of(key).values():
                np.add.at(costs, own, work / len(own))
        return np.maximum(costs, 1)

    def _groups_on(self, value: Value, axis: int) -> list[int]:
        units = self.units.on(value, axis)
        return [] if units is None else np.unique(self._group_of[units[units >= 0]]).tolist()

    def _tensor_of(self, key: Hashable) -> Tensor | None:
        """Return the model's tensor that a constant comes from."""
        constant = self.units.probe.constants.get(key)
        return None if constant is None else self._state.get(constant.name)

    def _maskable_weight(self, reader: Reader) -> Weight | None:
        """Return the weight whose reduction axis a product sums over, if it is used as it is."""
        graph, value, axis = self.units.probe.graph, reader.weight, reader.weight_axis
        while op := graph.writer(value):
            if family_of(op) not in _RELABELLINGS and op.kind != "unsqueeze":
                return None
            value, axis = main_input(op), op.attributes.get("perm", range(axis + 1))[axis]
        weight = self._weights.get(id(self._tensor_of(value.key)))
        layout = weight and weight.main_use.layout
        is_whole_axis = layout and layout.stack[2] == reader.x.shape[reader.x_axis]
        return weight if layout and is_whole_axis and layout.reduction_axis == axis else None
