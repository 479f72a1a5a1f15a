"""`sensitivity`: what each layer costs a model's outputs."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from paddle import nn

from .. import _paddle
from .._utils.arguments import as_keyword, checked_int
from .._utils.files import PathLike
from .._utils.progress import Clock
from .._utils.tables import format_table, html_table, listed, with_prefix
from .._utils.warnings import warn
from ..calibration.fisher import measure_fishers
from ..calibration.statistics import collect_statistics
from ..channels.planning import plan_channels
from ..channels.sizes import Preview
from ..data.batches import first_samples, read_batches, shuffled
from ..data.padding import TokenMask
from ..evaluation.divergence import Targets
from ..model.copies import inference_copy, matching_weights
from ..model.plan import Allocation, make_plan, nothing_to_prune
from ..model.selectors import Selectors, selector_for
from ..model.weights import Weight, list_layers
from ..patterns import PatternLike, as_pattern
from ..patterns.base import checked_sparsity, percent
from ..reporting import plots
from .allocating import Option, upgrades
from .channel_costs import measure_clusters
from .costs import Curve, Levels, measure_curves

_CAPTION = "the cost to the model's outputs of pruning one layer alone to each sparsity"


@dataclass(frozen=True)
class LayerCost:
    """One measured weight.

    Attributes:
        name: The selector that picks it.
        size: Its number of values. For channels, the multiply-adds that they take part in.
        is_forced: Whether it is pruned only under `force=`.
        joined: The other layers that read its channels, and so are pruned with it.
    """

    name: str
    size: int
    _curve: Curve
    is_forced: bool
    joined: tuple[str, ...] = ()

    def cost(self, sparsity: float) -> float:
        """Return the divergence of the model's outputs with this weight alone so sparse.

        That is their mean squared error as a share of their variance. For probabilities, it is
        taken on the logarithms of the five likeliest.
        """
        return float(self._curve.cost(sparsity))


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """What each layer costs the model's outputs. Prints as a table.

    Attributes:
        layers: An entry for each measured weight, in the model's order.
        shrinking: For channels, the model's size with all of them at each sparsity in the table.
    """

    layers: tuple[LayerCost, ...]
    _levels: Levels
    shrinking: tuple[Preview, ...] = ()

    def allocate(self, sparsity: float) -> Allocation:
        """Return the patterns that reach a total sparsity at the least cost, for `sparsify`.

        The total is over the measured weights. A layer that stays dense maps to None. With N:M,
        the total is the first that reaches `sparsity`.

        Raises:
            ValueError: If the layers cannot be that sparse.
        """
        sparsity, offered = checked_sparsity(sparsity), self._levels.offered
        if sparsity > offered[-1]:
            raise ValueError(f"allocate gives no layer more than {percent(offered[-1])} zeros")
        options = {
            layer: [Option(s, s * layer.size, layer.cost(s)) for s in offered]
            for layer in self.layers
        }
        chosen = dict.fromkeys(self.layers, 0.0)
        missing = sparsity * sum(layer.size for layer in self.layers)
        for layer, option in upgrades(options):
            if missing < 0.5:
                break
            step = option.sparsity - chosen[layer]
            step = min(step, missing / layer.size) if self._levels.is_continuous else step
            chosen[layer], missing = chosen[layer] + step, missing - step * layer.size
        patterns = {
            name: self._levels.pattern(round(s, 7)) if s > 1e-6 else None
            for layer, s in chosen.items()
            for name in (layer.name, *layer.joined)
        }
        forced = [
            n for layer in self.layers if layer.is_forced for n in (layer.name, *layer.joined)
        ]
        return Allocation(patterns, forced)

    def plot(self, path: PathLike) -> None:
        """Draw each layer's costs to a `.png`, `.svg` or `.pdf` file. Needs the extra `plot`."""
        plots.save_figure(self._figure, path)

    def _figure(self) -> Any:
        figure = plots.new_figure(9, 1.2 + plots.height_for(len(self.layers)))
        axes = figure.subplots()
        costs = np.array([[s.cost(level) for s in self.layers] for level in self._levels.measured])
        for level, row in zip(self._levels.measured, np.maximum(costs, 1e-7 * costs.max() or 1)):
            axes.plot(row, range(len(row)), "o", label=str(self._levels.pattern(level)))
        plots.name_rows(axes, [layer.name for layer in self.layers])
        axes.set(xscale="log", xlabel="cost to the model's outputs")
        axes.grid(color="#eeeeee")
        figure.legend(loc="outside upper center", ncols=3)
        return figure

    def _rows(self) -> list[list[str]]:
        shown = self._levels.measured
        size = "multiply-adds" if self.shrinking else "weights"
        rows = [["layer", size, *(str(self._levels.pattern(level)) for level in shown)]]
        for layer in self.layers:
            costs = (f"{layer.cost(level):.1e}" for level in shown)
            name = layer.name + f" and {len(layer.joined)} more" * bool(layer.joined)
            rows.append([name, with_prefix(layer.size), *costs])
        return rows

    def _notes(self) -> list[str]:
        sizes = zip(self._levels.measured, self.shrinking)
        return [_CAPTION, *(f"at {percent(level)} everywhere, {size}" for level, size in sizes)]

    def __repr__(self) -> str:
        return "\n".join([format_table(self._rows(), range(1, 5)), *self._notes()])

    def _repr_html_(self) -> str:
        return html_table(self._rows(), range(1, 5), "; ".join(self._notes()))


def sensitivity(
    model: nn.Layer,
    data: Iterable[Any],
    pattern: PatternLike = 0.5,
    *,
    include: Selectors | None = None,
    exclude: Selectors = (),
    force: Selectors = (),
    method: str = "admm",
    samples: int = 32,
    token_mask: TokenMask = None,
) -> Sensitivity:
    """Measure what pruning each layer costs the model's outputs. The model is not changed.

    Each layer in turn is pruned to three sparsities, with its other weights adjusted as `sparsify`
    does with data, and the model is run on `samples` samples.

    Args:
        model: Any `paddle.nn.Layer` that returns tensors.
        data: Batches without labels, as for `sparsify`.
        pattern: The kind of pattern, such as `Block(0.5, (1, 4))` or `Channels(0.5)`. Its own
            sparsity is ignored.
        include: Measure only these layers.
        exclude: Do not measure these.
        force: Measure these although they are left dense by default.
        method: The method that you will prune with, `"admm"` or `"kfac"`.
        samples: How many samples the outputs are compared on, rounded up to whole batches.
        token_mask: Which tokens are real, as for `sparsify`.

    Returns:
        The costs. They print as a table, and have `plot(path)` and `allocate(sparsity)`.

    Raises:
        TypeError: For an argument of the wrong kind.
        ValueError: For a bad pattern or selector, or data that the model fails on.

    Example:
        >>> costs = sensitivity(model, batches, Block(0.5, (1, 4)))
        >>> model = sparsify(model, costs.allocate(0.7), data=batches)
    """
    levels = Levels(pattern := as_pattern(pattern))
    if (samples := checked_int(samples, "samples")) < 1:
        raise ValueError(f"samples must be at least 1, got {samples}")
    if as_keyword(method) not in ("admm", "kfac"):
        raise ValueError(f'method must be "admm" or "kfac", got {method!r}')
    plan = make_plan(list_layers(model), pattern, include, exclude, force)
    batches = read_batches(data, model, token_mask)
    if traced := plan_channels(model, plan, batches[0].inputs):
        probes, with_fisher = (
            first_samples(shuffled(batches), samples),
            as_keyword(method) == "kfac",
        )
        clusters, sizes = measure_clusters(
            model, plan, traced, levels, batches, probes, with_fisher
        )
        return Sensitivity(tuple(_cluster_cost(*each) for each in clusters), levels, sizes)
    with inference_copy(model) as copy, _paddle.without_tf32():
        planned = plan.weights()
        originals = dict(zip(matching_weights(copy, model, planned), planned))
        with closing(Clock("sensitivity")) as clock:
            weights, fishers = list(originals), {}
            if as_keyword(method) == "kfac":
                fishers = measure_fishers(copy, weights, batches, clock.tick)
            statistics, reasons = collect_statistics(copy, weights, fishers, batches, clock)
            targets = Targets(copy, first_samples(shuffled(batches), samples))
            curves = measure_curves(copy, statistics, levels, targets, clock)
    if not curves:
        raise ValueError(nothing_to_prune(reasons))
    if reasons:
        lines = listed(f"{weight}: {reason}" for weight, reason in reasons.items())
        warn(f"these weights could not be measured, so allocate leaves them dense:{lines}")
    layers = []
    for copied, curve in curves.items():
        weight = originals[copied]
        is_forced = bool(weight.why_dense_by_default())
        layers.append(LayerCost(selector_for(weight), prod(weight.tensor.shape), curve, is_forced))
    return Sensitivity(tuple(layers), levels)


def _cluster_cost(weights: list[Weight], multiply_adds: int, curve: Curve) -> LayerCost:
    name, *joined = map(selector_for, weights)
    is_forced = any(weight.why_dense_by_default() for weight in weights)
    return LayerCost(name, multiply_adds, curve, is_forced, tuple(joined))
