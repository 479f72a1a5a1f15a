"""`plan_kernels`: choosing a kernel for each weight on its own, from a profile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from paddle import Tensor, nn

from ...model.weights import Weight, list_layers, list_weights
from ...reporting import Acceleration, KernelChoice, LayerReport
from . import layers, packing
from .profile import LayerCosts, Profile, layers_of

# With fewer zeros, a sparse kernel beats only a badly tuned dense one, such as Paddle's eager
# operators on an AMD processor. Paddle's predictor would still be faster with the dense layer.
_MIN_SPARSITY = 0.4
_FEW_ZEROS = f"under {_MIN_SPARSITY:.0%} zeros"
MIN_SPEEDUP = 1.05  # a smaller speedup may be timing noise


@dataclass(frozen=True)
class Choice:
    """How one weight will run.

    Attributes:
        entry: What the report will show.
        packed: The weight for its kernel, or None if it stays dense.
        wastes_zeros: Whether it is int8, with zeros that the kernel cannot skip.
    """

    costs: LayerCosts
    entry: LayerReport
    packed: Tensor | None = None
    wastes_zeros: bool = False

    def on_kernel(self, packed: Tensor, precision: str, note: str | None) -> Choice:
        """Return the choice to run on the weight `packed`."""
        fields: dict[str, Any] = {"kernel": "sparse", "precision": precision, "kernel_note": note}
        return replace(self, entry=replace(self.entry, reason=None, **fields), packed=packed)

    def left_dense(self, reason: str) -> Choice:
        """Return the choice to stay dense."""
        entry = replace(self.entry, kernel="dense", reason=reason, precision=None, kernel_note=None)
        return replace(self, entry=entry, packed=None)


@dataclass(frozen=True)
class KernelPlan:
    """A choice for each weight of a profiled model, and how to serve the result, if it is known."""

    choices: Sequence[Choice]
    serving: Acceleration = field(default_factory=Acceleration)

    @property
    def is_dense(self) -> bool:
        return all(choice.packed is None for choice in self.choices)

    @property
    def int8_choices(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.entry.precision == "int8"]

    def apply(self, copy: nn.Layer) -> None:
        """Convert the layers of a copy of that model, and record each choice for `report`."""
        for weight, choice in zip(list_weights(list_layers(copy)), self.choices):
            owners = layers_of(weight)
            entry, check = choice.entry, None
            if choice.packed is not None:
                entry, check = replace(entry, packed_bytes=choice.packed.shape[0]), layers.damage
                for owner in owners:
                    layers.convert(owner, choice.packed)
            KernelChoice(entry, check, weight.main_use.layout).leave_on(owners[0])


def plan_kernels(profile: Profile, max_error: float, keep_float32: Iterable[Weight]) -> KernelPlan:
    """Choose int8 where the profile tried it and its error allows, and else the faster float32.

    Args:
        keep_float32: Weights of the profile's own model.

    Raises:
        ValueError: If no layer could run on a kernel.
    """
    _check_any_left(profile)
    kept = set(map(profile.of, keep_float32))
    return KernelPlan([_choose(costs, max_error, costs in kept) for costs in profile.layers])


def _check_any_left(profile: Profile) -> None:
    """Raise ValueError, with a count of the reasons, if every weight has one to stay dense."""
    reasons = [
        costs.obstacle or (None if profile.is_int8 or _may_win_in_float32(costs) else _FEW_ZEROS)
        for costs in profile.layers
    ]
    if all(reasons):
        listed = "; ".join(f"{text} ({count})" for text, count in Counter(reasons).most_common())
        hint = '; precision="int8" takes dense layers too' if _FEW_ZEROS in reasons else ""
        raise ValueError(
            "accelerate found no layer to run on a sparse kernel: "
            + (listed + hint or "the model has no weights, or all are packed already")
        )


def _may_win_in_float32(costs: LayerCosts) -> bool:
    return costs.entry.sparsity >= _MIN_SPARSITY or layers.is_depthwise(costs.layer)


def _choose(costs: LayerCosts, max_error: float, is_kept: bool) -> Choice:
    entry = replace(costs.entry, int8_error=costs.int8_error)
    if costs.obstacle:
        return Choice(costs, entry).left_dense(costs.obstacle)
    not_int8 = _why_not_int8(costs, max_error, is_kept)
    if costs.in_int8 is not None and not not_int8:
        skipped = packing.share_of_zero_quads(layers.matrices_of(costs.layer))
        is_wasteful = entry.sparsity - skipped > 0.2
        advice = f"{skipped:.0%} of the weight is skipped; prune with Block(s, (1, 4))"
        timed = Choice(costs, replace(entry, speedup=costs.int8_speedup), wastes_zeros=is_wasteful)
        return timed.on_kernel(costs.in_int8, "int8", advice if is_wasteful else None)
    if not _may_win_in_float32(costs):
        return Choice(costs, entry).left_dense(not_int8 or _FEW_ZEROS)
    timed = Choice(costs, replace(entry, speedup=costs.float32_speedup))
    if costs.float32_speedup < MIN_SPEEDUP:
        return timed.left_dense(not_int8 or "the sparse kernel is no faster")
    note = "depthwise" if layers.is_depthwise(costs.layer) else not_int8
    return timed.on_kernel(costs.in_float32, "float32", note)


def _why_not_int8(costs: LayerCosts, max_error: float, is_kept: bool) -> str | None:
    """Return why a weight that was tried in int8 stays float32, or None."""
    if is_kept and (costs.in_int8 is not None or costs.int8_obstacle):
        return "in keep_float32"
    is_over = (costs.int8_error or 0) > max_error
    return costs.int8_obstacle or ("its int8 error is over max_error" if is_over else None)
