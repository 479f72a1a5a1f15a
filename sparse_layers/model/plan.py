"""Deciding which weight gets which pattern, and why the others stay dense. Changes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Union

from .._utils.tables import listed
from .._utils.tensors import is_finite
from .._utils.warnings import warn
from ..masks.distributed import refuse_stage_3
from ..masks.hooks import bindings_of, mask_name
from ..patterns import Pattern, PatternLike, as_pattern
from .layer_types import missing_weights
from .selectors import Selectors, select
from .weights import NamedLayer, Weight, list_weights

Patterns = Union[PatternLike, Mapping[Any, Union[PatternLike, None]]]


class AlwaysSparse:
    """Marks layer classes that are pruned as if forced, and raise if the pattern does not fit."""


@dataclass
class Plan:
    """Weights to prune together, by pattern, and the reason for each weight left dense."""

    groups: list[tuple[Pattern, list[Weight]]] = field(default_factory=list)
    dense: dict[Weight, str] = field(default_factory=dict)


def make_plan(
    named_layers: list[NamedLayer],
    patterns: Patterns,
    include: Selectors | None,
    exclude: Selectors,
    force: Selectors,
) -> Plan:
    """Resolve the pattern and selector arguments of `sparsify` into a `Plan`."""
    weights = list_weights(named_layers)
    everything = set(weights)
    if isinstance(patterns, Mapping):
        rules = [
            (select(key, "pattern key", named_layers, weights), _pattern_for(key, value))
            for key, value in patterns.items()
        ]
    else:
        rules = [(everything, as_pattern(patterns))]
    included = everything if include is None else select(include, "include", named_layers, weights)
    excluded = select(() if exclude is None else exclude, "exclude", named_layers, weights)
    forced = select(() if force is None else force, "force", named_layers, weights)
    for named in named_layers:
        for name in missing_weights(named.layer):
            raise ValueError(f'{named} has no parameter "{name}", which register_layer named')

    skipped = dict.fromkeys(everything - included, "not in include")
    return plan_for(weights, rules, skipped | dict.fromkeys(excluded, "excluded"), forced)


def plan_for(
    weights: list[Weight],
    rules: Sequence[tuple[set[Weight], Pattern | None]],
    skipped: Mapping[Weight, str],
    forced: set[Weight],
) -> Plan:
    """Return a plan that gives each weight the pattern of the first rule that contains it.

    A weight in `skipped` stays dense, for the reason given there.

    Raises:
        ValueError: If the plan prunes nothing, or includes a weight that cannot be ranked.
    """
    for weight in weights:
        refuse_stage_3(weight.tensor)
    plan, unclaimed = Plan(dense=dict(skipped)), set(weights) - set(skipped)
    for matched, pattern in rules:
        claimed = [weight for weight in weights if weight in matched and weight in unclaimed]
        unclaimed -= matched
        if pattern is None:
            plan.dense |= dict.fromkeys(claimed, "its pattern is None")
            continue
        reasons = {weight: _why_not_pruned(weight, pattern, weight in forced) for weight in claimed}
        plan.dense |= {weight: reason for weight, reason in reasons.items() if reason}
        if group := [weight for weight, reason in reasons.items() if not reason]:
            plan.groups.append((pattern, group))
    plan.dense |= dict.fromkeys(unclaimed, "no pattern key matches it")

    if not plan.groups:
        raise ValueError(nothing_to_prune({w: plan.dense[w] for w in weights}))
    for _, group in plan.groups:
        for weight in group:
            _check_prunable(weight)
    return plan


def _pattern_for(key: object, value: object) -> Pattern | None:
    """Parse one value of a pattern mapping, and name its `key` in any error. None stays None."""
    try:
        return None if value is None else as_pattern(value)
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
