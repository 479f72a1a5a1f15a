"""What `sensitivity` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils.files import PathLike
from .._utils.tables import format_table, html_table, with_prefix
from ..model.plan import Allocation
from ..patterns.base import checked_sparsity, percent
from ..reporting import plots
from .allocation import Option, upgrades
from .costs import Curve
from .levels import Levels

_CAPTION = "the cost to the model's outputs of pruning one layer alone to each sparsity"


@dataclass(frozen=True)
class LayerCost:
    """One measured weight.

    Attributes:
        name: The selector that picks it.
        size: Its number of values.
        is_forced: Whether it is pruned only under `force=`.
    """

    name: str
    size: int
    _curve: Curve
    is_forced: bool

    def cost(self, sparsity: float) -> float:
        """Return the divergence of the model's outputs with this weight alone so sparse.

        That is their mean squared error as a share of their variance. For probabilities, it is
        taken on the logarithms of the five likeliest.
        """
        return self._curve.cost(sparsity)


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """What each layer costs the model's outputs. Prints as a table.

    Attributes:
        layers: An entry for each measured weight, in the model's order.
    """

    layers: tuple[LayerCost, ...]
    _levels: Levels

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
            layer.name: self._levels.pattern(round(s, 7)) if s > 1e-6 else None
            for layer, s in chosen.items()
        }
        return Allocation(patterns, [layer.name for layer in self.layers if layer.is_forced])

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
        rows = [["layer", "weights", *(str(self._levels.pattern(level)) for level in shown)]]
        for layer in self.layers:
            costs = (f"{layer.cost(level):.1e}" for level in shown)
            rows.append([layer.name, with_prefix(layer.size), *costs])
        return rows

    def __repr__(self) -> str:
        return f"{format_table(self._rows(), range(1, 5))}\n{_CAPTION}"

    def _repr_html_(self) -> str:
        return html_table(self._rows(), range(1, 5), _CAPTION)
