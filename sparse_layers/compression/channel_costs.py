"""Measuring what pruning each set of joined layers' channels costs a model's outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from paddle import nn

from .._utils.sets import DisjointSets
from ..calibration.channels import costs_on_a_copy
from ..channels.planning import TracedChannels
from ..channels.sizes import Preview, preview_of
from ..data.batches import Batch
from ..evaluation.divergence import Targets
from ..model.plan import Plan, nothing_to_prune
from ..model.weights import Weight
from ..patterns.channel_groups import ChannelGroup
from ..patterns.channels import Channels, Ranking
from .costs import Curve, Levels


class Cluster(NamedTuple):
    """Weights that must have one pattern, since they read the same channels."""

    weights: list[Weight]
    multiply_adds: int
    curve: Curve


def measure_clusters(
    model: nn.Layer,
    plan: Plan,
    traced: TracedChannels,
    levels: Levels,
    batches: Sequence[Batch],
    probes: Sequence[Batch],
    with_fisher: bool,
) -> tuple[list[Cluster], tuple[Preview, ...]]:
    """Return each cluster's costs on `probes`, and the model's size at each measured level."""
    inputs = plan.channels()
    with costs_on_a_copy(model, plan, batches, with_fisher, "sensitivity") as (
        costs,
        copy,
        reasons,
    ):
        effects = costs.effects(list(costs.rankings), Targets(copy, probes))
    if not effects:
        raise ValueError(nothing_to_prune(reasons))
    joined, members = DisjointSets[ChannelGroup](), defaultdict(list)
    for own in inputs.values():
        joined.join(own.columns)
    for weight, own in inputs.items():
        members[joined.root(next(iter(own.columns)))].append(weight)
    clusters = []
    for root, weights in members.items():
        if groups := {group: effects[group] for group in effects if joined.root(group) is root}:
            errors = tuple(_cost(groups, level) ** 0.5 for level in levels.offered)
            work = round(sum(group.size * group.cost for group in groups))
            clusters.append(Cluster(weights, work, Curve(1.0, levels.offered, errors)))
    return clusters, tuple(_size_at(levels.pattern(s), traced, effects) for s in levels.measured)


def _cost(groups: Mapping[ChannelGroup, Ranking], sparsity: float) -> float:
    totals = {group: np.cumsum([0, *ranking.losses]) for group, ranking in groups.items()}
    return float(sum(np.interp(sparsity * g.size, range(g.size + 1), t) for g, t in totals.items()))


def _size_at(
    pattern: object, traced: TracedChannels, rankings: Mapping[ChannelGroup, Ranking]
) -> Preview:
    assert isinstance(pattern, Channels)
    removed = np.zeros(traced.units.count, bool)
    for group, kept in pattern.kept_units(rankings).items():
        removed[traced.members[group][~kept]] = True
    return preview_of(traced.units, removed)
