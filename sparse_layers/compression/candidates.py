"""What `compress` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from paddle import nn

from .._utils.files import PathLike
from .._utils.tables import format_table, html_table, with_prefix
from ..reporting import plots
from .parts import Part, rows_of


@dataclass(frozen=True)
class Candidate:
    """One model that `compress` judged.

    Attributes:
        name: "dense", "dense int8", "partly int8", "float32 kernels", "uniform", or "trial" and a
            number.
        sparsity: The share of the weights that could be pruned which are zero or cut out.
        score: One minus its estimated drop, or what the metric's function gave.
        holds: Whether it is within `max_drop`. None if it seemed so, but needed no verdict.
        seconds: Its time on the example.
        size: The bytes of its tensors, as they are exported.
        bound: A one-sided 90% upper bound on its drop. None for the dense model or a function.
    """

    name: str
    sparsity: float
    score: float
    holds: bool | None
    seconds: float
    size: int
    bound: float | None = None


@dataclass(frozen=True, repr=False)
class Compression:
    """The result of `compress`. Prints as a table.

    Attributes:
        fast: The fastest candidate that holds, for `export`. It is the model that was judged.
        model: The same model before `shrink` and `accelerate`: float32, trainable, with masks.
        candidates: Every candidate, from the dense model on.
        best: The entry of `candidates` for `fast`.
        notes: Lines on how the candidates were scored and timed, and on the outcome.
        parts: What was done to each part of the model.
        next_step: How to serve `fast`.
    """

    fast: nn.Layer
    model: nn.Layer
    candidates: tuple[Candidate, ...]
    best: Candidate
    notes: tuple[str, ...]
    parts: tuple[Part, ...]
    next_step: str

    def plot(self, path: PathLike) -> None:
        """Draw score against speed to a `.png`, `.svg` or `.pdf` file. Needs the extra `plot`."""
        plots.save_figure(self._figure, path)

    def _figure(self) -> Any:
        figure = plots.new_figure(7.5, 4.5)
        axes = figure.subplots()
        for index, each in enumerate(self.candidates):
            point, size = (self._speedup(each), each.score), with_prefix(each.size, "B")
            marker = "*" if each is self.best else "x" if each.holds is False else "o"
            label = f"{each.name}: {each.sparsity:.0%} pruned, {size}, {self._verdict(each)}"
            axes.plot(*point, marker, color=f"C{index}", markersize=10, label=label)
        axes.set(xlabel="speed-up over the dense model", ylabel="score")
        axes.grid(color="#eeeeee")
        figure.legend(loc="outside lower center", ncols=2)
        return figure

    def _speedup(self, candidate: Candidate) -> float:
        return self.candidates[0].seconds / candidate.seconds

    def _verdict(self, candidate: Candidate) -> str:
        words = {True: "holds", False: "loses too much", None: "not judged"}
        return "chosen" if candidate is self.best else words[candidate.holds]

    def _rows(self) -> list[list[str]]:
        rows = [
            ["candidate", "sparsity", "score", "drop at most", "time", "speed-up", "size", "status"]
        ]
        for each in self.candidates:
            speed = f"{1000 * each.seconds:.3g} ms", f"{self._speedup(each):.2f}x"
            bound = "" if each.bound is None else f"{each.bound:.2%}"
            figures = f"{each.sparsity:.1%}", f"{each.score:.4f}", bound, *speed
            rows.append([each.name, *figures, with_prefix(each.size, "B"), self._verdict(each)])
        return rows

    def __repr__(self) -> str:
        tables = (
            format_table(self._rows(), range(1, 7)),
            format_table(rows_of(self.parts), range(1, 5)),
        )
        return "\n\n".join([*tables, "\n".join([*self.notes, self.next_step])])

    def _repr_html_(self) -> str:
        candidates = html_table(self._rows(), range(1, 7), "; ".join(self.notes))
        return candidates + html_table(rows_of(self.parts), range(1, 5), self.next_step)
