"""What `report` returns, and how it is shown."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from math import prod
from typing import Any

from numpy.typing import NDArray

from .._utils.files import PathLike
from .._utils.tables import format_table, html_table, with_prefix
from ..channels.sizes import Preview
from . import plots

_TOTALS = (
    "ok",
    "sparsity",
    "target_sparsity",
    "dense_bytes",
    "packed_bytes",
    "multiply_adds",
    "multiply_adds_saved",
    "output_error",
    "onednn",
    "serving",
)
# The table's columns, and whether each column is shown even if it is empty.
_COLUMNS = {
    **dict.fromkeys(["layer", "shape", "pattern", "sparsity"], True),
    **dict.fromkeys(["inputs kept", "shrunk"], False),
    **dict.fromkeys(
        ["target", "kept magnitude", "error", "int8 error", "speed-up", "packed"], False
    ),
    **dict.fromkeys(["multiply-adds saved", "tensor cores"], False),
    "status": True,
}
_TEXT_COLUMNS = ("layer", "shape", "pattern", "shrunk", "tensor cores", "status")


@dataclass(frozen=True)
class LayerReport:
    """One weight of one layer.

    Attributes:
        name: The layer's structured name, as selectors take it; empty for the model itself.
        weight: The parameter's attribute name.
        shape: Its shape, as stored.
        pattern: Its mask's pattern, or None if it has no mask. In a copy from `accelerate`, the
            pattern that it had in the original.
        sparsity: The fraction of stored values that are zero.
        kept_magnitude: The share of `sum(abs(weight))` that survived when the mask was made. None
            without a mask, or with one from a checkpoint.
        valid: Whether the stored values obey the mask and the pattern. None without a mask. For
            a weight on a sparse kernel, whether its packed form is intact.
        reason: Why it is dense or invalid, else None.
        shared_with: Other state-dict keys of the same weight.
        kernel: In a copy from `accelerate`, `"sparse"` for one of this library's kernels and
            `"dense"` for Paddle's own. Otherwise None.
        speedup: Dense time over sparse time on `accelerate`'s example, or None if not timed.
        dense_bytes: Its size as an ordinary tensor.
        packed_bytes: Its size in a file from `save`.
        multiply_adds: The multiply-adds that a dense layer does with it on the example. None
            without an example, or if its layer did not run or does not show how it uses the weight.
        multiply_adds_saved: How many of those multiply by a zero weight.
        fits_tensor_cores: Whether NVIDIA's sparse tensor cores take it as it is stored.
        tensor_core_dtypes: The dtypes in which they would take it. Empty unless it is 2:4.
        tensor_core_obstacle: For a 2:4 weight that they do not take as it is, the reason.
        reconstruction_error: After `sparsify` with `data`, the norm of the change in the layer's
            outputs over the norm of those outputs. Otherwise None.
        calibration_note: What calibration had to work round, or why it fell back to magnitude.
        target_sparsity: Under a schedule, the sparsity that it ends with. Otherwise None.
        schedule: That schedule and its position, as text.
        precision: `"int8"` or `"float32"` for a weight on one of this library's kernels, else None.
        int8_error: The norm of the change that int8 makes to the layer's outputs on `accelerate`'s
            example, over the norm of those outputs without the bias. None if it was not tried.
        kernel_note: Why it has that kernel, or what would make the kernel faster.
        inputs_kept: Under `Channels`, how many of its inputs the mask keeps, and how many it has.
        shrunk_shape: Its shape after `shrink`. None without an example, or if it stays as it is.
    """

    name: str
    weight: str
    shape: tuple[int, ...]
    pattern: str | None
    sparsity: float
    kept_magnitude: float | None
    valid: bool | None
    reason: str | None
    shared_with: tuple[str, ...]
    kernel: str | None = None
    speedup: float | None = None
    dense_bytes: int = 0
    packed_bytes: int = 0
    multiply_adds: int | None = None
    multiply_adds_saved: int | None = None
    fits_tensor_cores: bool = False
    tensor_core_dtypes: tuple[str, ...] = ()
    tensor_core_obstacle: str | None = None
    reconstruction_error: float | None = None
    calibration_note: str | None = None
    target_sparsity: float | None = None
    schedule: str | None = None
    _corner: NDArray[Any] | None = field(default=None, repr=False, compare=False)
    precision: str | None = None
    int8_error: float | None = None
    kernel_note: str | None = None
    inputs_kept: tuple[int, int] | None = None
    shrunk_shape: tuple[int, ...] | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """What `report` found. Prints as a table.

    Attributes:
        layers: An entry for each weight matrix or kernel, in the model's order.
        output_error: For an int8 copy from `accelerate`, the change in the model's outputs on the
            example, as a share of their norm. Otherwise None.
        onednn: Whether to serve a copy from `accelerate` with oneDNN. None if that was not timed.
        serving: That advice with its times, as text, or why the timing failed.
        shrinking: With an example, for a model with dead channels: its `channels`, `parameters`
            and `multiply_adds`, in `before` and in `after`. Otherwise None.
        shrinking_note: Why that is not known.
    """

    layers: tuple[LayerReport, ...]
    output_error: float | None = None
    onednn: bool | None = None
    serving: str | None = None
    shrinking: Preview | None = None
    shrinking_note: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the model has masked or packed weights, and all of them are valid."""
        verdicts = self._verdicts()
        return bool(verdicts) and all(verdicts)

    @property
    def sparsity(self) -> float:
        """The fraction of zeros in all the listed weights, dense ones included."""
        zeros = sum(layer.sparsity * prod(layer.shape) for layer in self.layers)
        return zeros / (self._size() or 1)

    @property
    def target_sparsity(self) -> float:
        """What `sparsity` will be when every schedule has ended."""
        ends = (
            (w.sparsity if w.target_sparsity is None else w.target_sparsity, w) for w in self.layers
        )
        return sum(end * prod(layer.shape) for end, layer in ends) / (self._size() or 1)

    @property
    def dense_bytes(self) -> int:
        """The size of the listed weights as ordinary tensors."""
        return sum(layer.dense_bytes for layer in self.layers)

    @property
    def packed_bytes(self) -> int:
        """The size of the listed weights in a file from `save`."""
        return sum(layer.packed_bytes for layer in self.layers)

    @property
    def multiply_adds(self) -> int | None:
        """The multiply-adds of dense layers on the example; None if no weight was counted."""
        return self._total("multiply_adds")

    @property
    def multiply_adds_saved(self) -> int | None:
        """How many of the `multiply_adds` multiply by a zero weight."""
        return self._total("multiply_adds_saved")

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain values that JSON can hold."""
        names = [item.name for item in fields(LayerReport) if item.repr]
        rows = ({name: getattr(layer, name) for name in names} for layer in self.layers)
        layers = [{k: list(v) if isinstance(v, tuple) else v for k, v in r.items()} for r in rows]
        totals = {name: getattr(self, name) for name in _TOTALS}
        return {
            **totals,
            "shrinking": self.shrinking and self.shrinking.to_dict(),
            "layers": layers,
        }

    def plot(self, path: PathLike) -> None:
        """Draw sparsity by layer, and close-ups of a few layers' zeros. Needs the extra `plot`.

        Args:
            path: The picture to write. Its ending, such as `.png` or `.svg`, gives the format.
        """
        rows = [
            plots.Row(_display_name(w), w.sparsity, w.pattern, w.valid is False, w._corner)
            for w in self.layers
        ]
        plots.draw(rows, self._summary()[0], path)

    def __repr__(self) -> str:
        return "\n".join([format_table(*self._table()), *self._summary()])

    def _repr_html_(self) -> str:
        return html_table(*self._table(), caption="; ".join(self._summary()))

    def _table(self) -> tuple[list[list[str]], list[int]]:
        """Return the table's rows, header first, and the indices of its numeric columns.

        Optional columns are left out if they are empty.
        """
        rows = [_cells(layer) for layer in self.layers]
        header = [
            name
            for name, always in _COLUMNS.items()
            if always or any(row[name] != "-" for row in rows)
        ]
        numeric_columns = [index for index, name in enumerate(header) if name not in _TEXT_COLUMNS]
        return [header, *([row[name] for name in header] for row in rows)], numeric_columns

    def _summary(self) -> list[str]:
        """Return the lines below the table: validity and sparsity, savings, and any schedules."""
        state = "packed" if any(layer.kernel for layer in self.layers) else "masked"
        verdicts = self._verdicts()
        invalid = verdicts.count(False)
        verdict = (
            f"{invalid} INVALID" if invalid else "all valid" if verdicts else "nothing to check"
        )
        sizes = (with_prefix(size, "B") for size in (self.dense_bytes, self.packed_bytes))
        gains = "{} of weights pack to {}".format(*sizes)
        if work := self.multiply_adds:
            saved = (self.multiply_adds_saved or 0) / work
            gains += f"; {saved:.1%} of {with_prefix(work)} multiply-adds are saved"
            if unknown := sum(layer.multiply_adds is None for layer in self.layers):
                gains += f" (weights not counted: {unknown})"
        error = _percentage(self.output_error)
        change = self.output_error is not None and f"int8 changed the example's outputs by {error}"
        return [
            f"{len(verdicts)} of {len(self.layers)} weights {state}, {verdict}; "
            f"{self.sparsity:.1%} of {self._size():,} values are zero",
            gains,
            *dict.fromkeys(layer.schedule for layer in self.layers if layer.schedule),
            *filter(None, [change or None, self.serving, self.shrinking_note]),
            *([str(self.shrinking)] if self.shrinking else []),
        ]

    def _total(self, name: str) -> int | None:
        """Return the sum of the field `name` over all weights, or None if it is None for all."""
        counts = [count for layer in self.layers if (count := getattr(layer, name)) is not None]
        return sum(counts) if counts else None

    def _verdicts(self) -> list[bool]:
        """Return the `valid` flag of each masked or packed weight."""
        return [layer.valid for layer in self.layers if layer.valid is not None]

    def _size(self) -> int:
        """Return the total number of values in the listed weights."""
        return sum(prod(layer.shape) for layer in self.layers)


def _display_name(layer: LayerReport) -> str:
    """Return the name to show for a weight: its layer's, plus its attribute unless `weight`."""
    name = layer.name if layer.weight == "weight" else f"{layer.name}.{layer.weight}".lstrip(".")
    return name or "(model)"


def _percentage(fraction: float | None) -> str:
    """Format a fraction as a percentage, or None as `-`."""
    return "-" if fraction is None else f"{fraction:.1%}"


def _cells(layer: LayerReport) -> dict[str, str]:
    """Return the text of one weight's table row, by column name."""
    saved, fit = layer.multiply_adds_saved, "yes" if layer.fits_tensor_cores else "-"
    return {
        "layer": _display_name(layer),
        "shape": "x".join(map(str, layer.shape)),
        "pattern": layer.pattern or "-",
        "sparsity": _percentage(layer.sparsity),
        "inputs kept": "/".join(map(str, layer.inputs_kept or "-")),
        "shrunk": "x".join(map(str, layer.shrunk_shape or "-")),
        "target": _percentage(layer.target_sparsity),
        "kept magnitude": _percentage(layer.kept_magnitude),
        "error": _percentage(layer.reconstruction_error),
        "int8 error": _percentage(layer.int8_error),
        "speed-up": "-" if layer.speedup is None else f"{layer.speedup:.2f}x",
        "packed": with_prefix(layer.packed_bytes, "B"),
        "multiply-adds saved": "-" if saved is None else with_prefix(saved),
        "tensor cores": "-" if layer.kernel else layer.tensor_core_obstacle or fit,
        "status": _status(layer),
    }


def _status(layer: LayerReport) -> str:
    """Return the text of the status column for one weight."""
    if layer.valid is False:
        status = f"INVALID: {layer.reason}"
    elif layer.reason:
        status = f"dense: {layer.reason}" if layer.sparsity < 0.01 or layer.kernel else layer.reason
    elif layer.kernel:
        status = "int8 kernel" if layer.precision == "int8" else "sparse kernel"
    else:
        status = "valid"
    status = "; ".join(filter(None, [status, layer.kernel_note, layer.calibration_note]))
    return f"{status} (also {', '.join(layer.shared_with)})" if layer.shared_with else status
