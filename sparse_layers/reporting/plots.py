"""A picture of sparsity by layer, with close-ups of the zeros."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from .._utils import files
from .._utils.extras import imported
from .._utils.tables import printable

_CORNER = (16, 32)  # outputs and inputs in a close-up
_CLOSE_UPS = 4
_NAMED_ROWS = 120
_KEPT, _DENSE, _FAULTY, _PRUNED = "#1f5fa8", "#9aa3ad", "#c8372d", "#eef1f5"
# Matplotlib's own font has no Chinese.
_CHINESE_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "PingFang SC",
    "Microsoft YaHei",
    "SimHei",
)


@dataclass(frozen=True)
class Row:
    """The data that the plot shows for one weight."""

    name: str
    sparsity: float
    pattern: str | None
    faulty: bool
    corner: NDArray[Any] | None


def corner_of(support: Tensor) -> NDArray[Any]:
    """Return the top left corner of the first matrix, for a close-up."""
    return np.array(support[0, : _CORNER[0], : _CORNER[1]].numpy())


def draw(rows: Sequence[Row], title: str, path: files.PathLike) -> None:
    """Plot the rows and save the picture to `path`."""
    if not rows:
        raise ValueError("there are no weights to plot")
    save_figure(lambda: _figure(rows, title), path)


def checked_target(path: files.PathLike) -> Path:
    """Return `path` as a file that a plot can be saved to, or raise with the cause."""
    target = files.as_target(path)
    canvas = imported("matplotlib.backend_bases", "plot").FigureCanvasBase
    formats = canvas.get_supported_filetypes().keys() - {"pgf"}  # which needs LaTeX
    if target.suffix[1:].lower() not in formats:
        raise ValueError(f'a plot\'s name must end in .png, .svg or .pdf, got "{target.name}"')
    files.check_writable(target)
    return target


def save_figure(make: Callable[[], Any], path: files.PathLike) -> None:
    """Make a figure in the library's style, and save it in the format that `path` names."""
    target = checked_target(path)
    matplotlib = imported("matplotlib", "plot")
    installed = {
        font.name for font in imported("matplotlib.font_manager", "plot").fontManager.ttflist
    }
    style = {
        "font.family": ["DejaVu Sans", *(name for name in _CHINESE_FONTS if name in installed)],
        "font.size": 9,
        "text.parse_math": False,
        "text.usetex": False,
    }
    with matplotlib.rc_context(style):
        figure = make()
        with files.replacing(target) as draft:
            figure.savefig(draft, dpi=120)


def new_figure(width: float, height: float) -> Any:
    return imported("matplotlib.figure", "plot").Figure((width, height), layout="constrained")


def height_for(rows: int) -> float:
    """Return the inches that so many named rows need."""
    return 0.19 * min(rows, _NAMED_ROWS)


def name_rows(axes: Any, names: Sequence[str]) -> None:
    """Put the names down the vertical axis, leaving some out if there are too many."""
    step = -(-len(names) // _NAMED_ROWS)
    axes.set_yticks(range(0, len(names), step), [_shorten(name, 48) for name in names[::step]])
    axes.set(ylim=(len(names) - 0.4, -0.6))


def _figure(rows: Sequence[Row], title: str) -> Any:
    """Return a figure with a bar for each weight, above close-ups of a few sparse weights."""
    sparse = [row for row in rows if row.corner is not None and row.sparsity and row.pattern]
    picks = np.unique(np.linspace(0, len(sparse) - 1, min(_CLOSE_UPS, len(sparse))).round())
    heights = [0.9 + height_for(len(rows)), 1.9][: 2 if sparse else 1]
    figure = new_figure(10, sum(heights))
    figure.suptitle(title)
    parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    _draw_bars(parts[0].subplots(), rows)
    if sparse:
        for axes, index in zip(parts[1].subplots(1, len(picks), squeeze=False)[0], picks):
            _draw_corner(axes, sparse[int(index)])
    return figure


def _draw_bars(axes: Any, rows: Sequence[Row]) -> None:
    """Draw each weight's sparsity as a bar, labelled with its pattern if there is room."""
    colours = [_FAULTY if row.faulty else _KEPT if row.pattern else _DENSE for row in rows]
    bars = axes.barh(range(len(rows)), [100 * row.sparsity for row in rows], color=colours)
    name_rows(axes, [row.name for row in rows])
    if len(rows) <= _NAMED_ROWS:
        for bar, row in zip(bars, rows):
            label = row.pattern or ("dense" if row.sparsity < 0.01 else "no mask")
            inside = row.sparsity > 0.75
            axes.annotate(
                f"{label}, INVALID" if row.faulty else label,
                (bar.get_width(), bar.get_y() + bar.get_height() / 2),
                (-4 if inside else 4, 0),
                textcoords="offset points",
                ha="right" if inside else "left",
                va="center",
                color="white" if inside else _FAULTY if row.faulty else "black",
                fontsize=8,
            )
    axes.set(xlim=(0, 100), xlabel="zeros (%)")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_corner(axes: Any, row: Row) -> None:
    """Draw a close-up of the kept and pruned values in one corner of a weight."""
    assert row.corner is not None
    colours = imported("matplotlib.colors", "plot").ListedColormap([_PRUNED, _KEPT])
    axes.pcolormesh(row.corner, cmap=colours, vmin=0, vmax=1, edgecolors="white", linewidth=0.3)
    outputs, inputs = row.corner.shape
    axes.set(aspect="equal", ylim=(outputs, 0), xticks=range(0, inputs + 1, 4), yticks=[])
    axes.set(xlabel="inputs (kept weights are blue)", ylabel="outputs")
    axes.set_title(f"{_shorten(row.name, 32)}\n{row.pattern}", fontsize=9)


def _shorten(name: str, length: int) -> str:
    """Return `name` in printable form, cut to `length` characters by dropping its start."""
    text = printable(name)
    return text if len(text) <= length else "..." + text[3 - length :]
