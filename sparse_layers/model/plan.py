"""Deciding which weight gets which pattern, and why the others stay dense. Changes nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Union

from .. import _paddle
from .._utils.tables import listed
from .._utils.tensors import is_finite
from .._utils.warnings import warn
from ..masks.distributed import refuse_stage_3
from ..masks.hooks import bindings_of, mask_name
from ..patterns import EXISTING, Channels, Pattern, PatternLike, as_pattern, is_existing
from ..patterns.channel_groups import InputChannels
from ..patterns.dense import Dense
from ..patterns.layout import Layout
from .existing import existing_pattern, existing_support, why_not_sparse
from .layer_types import missing_weights
from .selectors import Selection, Selectors, as_list
from .weights import NamedLayer, Weight, list_weights

Patterns = Union[PatternLike, Mapping[Any, Union[PatternLike, None]]]


class AlwaysSparse:
    """Marks layer classes that are pruned as if forced, and raise if the pattern does not fit."""


class Allocation(dict[str, Union[Pattern, None]]):
    """A mapping from layers to patterns, which also remembers the layers that need `force=`."""

    def __init__(self, patterns: Mapping[str, Pattern | None], forced: Sequence[str]) -> None:
        super().__init__(patterns)
        self.forced = forced


@dataclass
class Plan:
    """What a call will prune, and why each other weight stays dense.

    Attributes:
        groups: Each pattern, with the weights that are pruned to it together.
        dense: The reason for each weight that is not pruned.
        unprunable: The weights in `dense` that the user did ask to prune.
        existing: The weights in `groups` whose masks are the zeros that they already have.
        forced: The weights that the user picked by `force`.
        excluded: Those that the user picked by `exclude`.
        layouts: The layout of each weight under `Channels`, with its groups.
        selections: The weights of each of the user's selectors and patterns.
    """

    groups: list[tuple[Pattern, list[Weight]]] = field(default_factory=list)
    dense: dict[Weight, str] = field(default_factory=dict)
    unprunable: list[Weight] = field(default_factory=list)
    existing: set[Weight] = field(default_factory=set)
    forced: set[Weight] = field(default_factory=set)
    excluded: set[Weight] = field(default_factory=set)
    layouts: dict[Weight, Layout] = field(default_factory=dict)
    selections: list[set[Weight]] = field(default_factory=list)

    def weights(self) -> list[Weight]:
        """Return the weights of all groups, in order."""
        return [weight for _, group in self.groups for weight in group]

    def has_channels(self) -> bool:
        return any(isinstance(pattern, Channels) for pattern, _ in self.groups)

    def channels(self) -> dict[Weight, InputChannels]:
        """Return the groups that each planned weight under `Channels` reads."""
        layouts = ((weight, self.layout_of(weight)) for weight in self.weights())
        return {weight: layout.channels for weight, layout in layouts if layout.channels}

    def layout_of(self, weight: Weight) -> Layout:
        """Return the layout in which a planned weight is masked."""
        assert weight.main_use.layout is not None
        return self.layouts.get(weight, weight.main_use.layout)

    def spare_frozen(self) -> None:
        """Frozen weights among trainable ones are a teacher's, or cannot recover from pruning."""
        self.spare(filter(Weight.is_frozen, self.weights()), "frozen among trainable weights")

    def spare(self, weights: Iterable[Weight], reason: str) -> None:
        """Leave these weights dense, unless they are forced, or a selection holds no other."""
        planned = set(self.weights())
        risky = planned.intersection(weights)
        picked = (selection for selection in self.selections if selection & planned <= risky)
        spared = {w for w in risky - self.forced.union(self.existing, *picked) if not w.binding}
        self.dense |= dict.fromkeys(spared, f"{reason}; force= prunes it")
        self.unprunable += [weight for weight in self.weights() if weight in spared]
        groups = (
            (pattern, [w for w in group if w not in spared]) for pattern, group in self.groups
        )
        self.groups = [(pattern, group) for pattern, group in groups if group]


def make_plan(
    named_layers: list[NamedLayer],
    patterns: Patterns,
    include: Selectors | None,
    exclude: Selectors,
    force: Selectors,
) -> Plan:
    """Resolve the pattern and selector arguments of `sparsify` into a `Plan`."""
    weights = list_weights(named_layers)
    everything, select = set(weights), Selection(named_layers, weights).select
    if isinstance(patterns, Mapping):
        rules = [(select(k, "pattern key"), _pattern_for(k, v)) for k, v in patterns.items()]
    else:
        rules = [(everything, EXISTING if is_existing(patterns) else as_pattern(patterns))]
    picks = [
        select(one, "include") for one in as_list(() if include is None else include, "include")
    ]
    included = everything if include is None else set[Weight]().union(*picks)
    excluded = select(() if exclude is None else exclude, "exclude")
    forced = select(() if force is None else force, "force")
    if isinstance(patterns, Allocation):
        forced |= select(patterns.forced, "force")
    for named in named_layers:
        for name in missing_weights(named.layer):
            raise ValueError(f'{named} has no parameter "{name}", which register_layer named')

    skipped = dict.fromkeys(everything - included, "not in include")
    plan = plan_for(weights, rules, skipped | dict.fromkeys(excluded, "excluded"), forced)
    plan.forced, plan.selections = forced, [*picks, *(matched for matched, _ in rules)]
    plan.excluded = excluded
    return plan


def plan_for(
    weights: list[Weight],
    rules: Sequence[tuple[set[Weight], Pattern | str | None]],
    skipped: Mapping[Weight, str],
    forced: set[Weight],
) -> Plan:
    """Return a plan that gives each weight the pattern of the first rule that contains it.

    A rule's pattern may also be `EXISTING` or None. A weight in `skipped` stays dense, for the
    reason given there.

    Raises:
        ValueError: If the plan prunes nothing, or includes a weight that cannot be ranked.
    """
    for weight in weights:
        refuse_stage_3(weight.tensor)
    plan, unclaimed = Plan(dense=dict(skipped)), set(weights) - set(skipped)
    position = {weight: index for index, weight in enumerate(weights)}
    for matched, pattern in rules:
        claimed = sorted(matched & unclaimed, key=position.__getitem__)
        unclaimed -= matched
        if pattern is None:
            plan.dense |= dict.fromkeys(claimed, "its pattern is None")
        elif isinstance(pattern, str):
            for weight in claimed:
                _plan_existing(plan, weight)
        else:
            reasons = {w: _why_not_pruned(w, pattern, w in forced) for w in claimed}
            plan.dense |= {weight: reason for weight, reason in reasons.items() if reason}
            plan.unprunable += [weight for weight, reason in reasons.items() if reason]
            if group := [weight for weight, reason in reasons.items() if not reason]:
                plan.groups.append((pattern, group))
    plan.dense |= dict.fromkeys(unclaimed, "no pattern key matches it")

    if not plan.groups:
        raise ValueError(nothing_to_prune({w: plan.dense[w] for w in weights}))
    for weight in plan.weights():
        _check_prunable(weight)
    return plan


def _plan_existing(plan: Plan, weight: Weight) -> None:
    """Add `weight` to the plan under the pattern of its own zeros, or say why it stays dense."""
    if obstacle := weight.obstacle():
        plan.dense[weight] = obstacle
        return
    with _paddle.computing_on(weight.tensor):
        support = existing_support(weight)
        # A weight must leave its schedule, however little that has pruned.
        is_scheduled = weight.binding is not None and weight.binding.schedule_entry is not None
        if (reason := why_not_sparse(support)) and not (is_scheduled and bool(support.any())):
            plan.dense[weight] = reason
        else:
            pattern = Dense() if bool(support.all()) else existing_pattern(weight, support)
            plan.groups.append((pattern, [weight]))
            plan.existing.add(weight)


def _pattern_for(key: object, value: object) -> Pattern | str | None:
    """Parse one value of a pattern mapping, and name its `key` in any error. None stays None."""
    try:
        return None if value is None else EXISTING if is_existing(value) else as_pattern(value)
    except (TypeError, ValueError) as error:
        where = f'"{key}"' if isinstance(key, str) else repr(key)
        raise type(error)(f"for {where}: {error}") from None


def _why_not_pruned(weight: Weight, pattern: Pattern, forced: bool) -> str | None:
    """Return the reason why `weight` is not pruned to `pattern`, or None if it is pruned.

    If the pattern cannot apply, an `AlwaysSparse` layer raises ValueError, and a weight that is
    already masked gives a warning.
    """
    always_sparse = any(isinstance(use.owner.layer, AlwaysSparse) for use in weight.uses)
    obstacle = weight.obstacle() or _pattern_obstacle(weight, pattern)
    if obstacle and always_sparse and weight.main_use.layout:
        raise ValueError(f"{weight} cannot take {pattern}: {obstacle}")
    if obstacle and weight.binding:
        warn(f"{weight} keeps its present mask: {obstacle}")
    if obstacle or forced or always_sparse or weight.binding:
        return obstacle
    default_reason = weight.why_dense_by_default()
    return default_reason and f"{default_reason}; force= prunes it"


def _pattern_obstacle(weight: Weight, pattern: Pattern) -> str | None:
    """Return the reason why `pattern` does not fit the weight's layouts, or None if it fits."""
    layouts = [use.layout for use in weight.uses if use.layout]
    if pattern.follows_axes and len(set(layouts)) > 1:
        return "shared by layers that reduce over different axes"
    return pattern.obstacle(layouts[0])


def _check_prunable(weight: Weight) -> None:
    """Raise ValueError if the weight holds NaN or infinity, or its mask's name is taken."""
    if not is_finite(weight.tensor):
        raise ValueError(f"{weight} holds NaN or infinity, so its weights cannot be ranked")
    check_room_for_mask(weight)


def check_room_for_mask(weight: Weight) -> None:
    """Raise ValueError if a layer that uses `weight` has another attribute with its mask's name."""
    for use in weight.uses:
        layer, name = use.owner.layer, mask_name(use.attribute)
        if hasattr(layer, name) and use.attribute not in bindings_of(layer):
            raise ValueError(f'{use.owner} already has an attribute "{name}", which its mask needs')


def nothing_to_prune(reasons: Mapping[Any, str]) -> str:
    """Return the error message for a call that prunes nothing, with the weights' reasons."""
    lines = [f"{weight}: {reason}" for weight, reason in reasons.items()]
    return "this call would prune nothing:" + listed(lines or ["the model has no weights"])
