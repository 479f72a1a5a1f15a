"""`convert`: applying a plan to a copy of a model, and checking the copy's outputs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from math import nextafter
from statistics import median_high
from typing import NamedTuple

from paddle import nn

from ...data.batches import Batch
from ...evaluation.metrics import RELATIVE_ERROR, Difference, Reference, changed_values
from ...model.copies import inference_copy
from ...model.weights import Weight
from .plan import KernelPlan, plan_kernels
from .profile import Profile
from .tuning import tuned

# Int8 costs DistilBERT and ResNet-50 no accuracy, at up to 0.08 in a layer and 0.16 in the outputs.
DEFAULT_MAX_ERROR, _LARGEST_OUTPUT_ERROR = 0.1, 0.2
# Rounding can flip a label, or a threshold and with it a shape.
_CHANGED = replace(changed_values(0.01, 0.001), skips_reshaped=True, labels="never")


class Conversion(NamedTuple):
    """A copy on the kernels, its plan, and int8's change to its outputs; None without int8."""

    fast: nn.Layer
    plan: KernelPlan
    int8_change: Difference | None


def convert(profile: Profile, plan: KernelPlan) -> Conversion:
    """Return a copy of the profiled model that runs as `plan` says.

    Raises:
        ValueError: If the model does not work once its weights are packed.
    """
    with inference_copy(profile.model) as fast:
        metric = RELATIVE_ERROR if plan.int8_choices else _CHANGED
        reference = Reference(fast, [Batch(profile.example)], metric)
        plan.apply(fast)
        try:
            change = reference.compare(fast)
        except ValueError as error:  # the profile misses some ways to read a weight
            raise _broken_by_packing(f"It raised {error.__cause__!r}") from error
    if not plan.int8_choices and (change.loss or 0) > 0.5:
        raise _broken_by_packing("Its outputs on the example changed")
    replace(plan.serving, output_error=change.loss if plan.int8_choices else None).leave_on(fast)
    return Conversion(fast, plan, change if plan.int8_choices else None)


def convert_within_error(
    profile: Profile, max_error: float, keep_float32: Collection[Weight] = (), tune: bool = False
) -> Conversion:
    """Plan and convert, with fewer int8 layers for as long as the outputs change too much."""
    allowed = max(max_error, _LARGEST_OUTPUT_ERROR)
    while True:
        plan = plan_kernels(profile, max_error, keep_float32)
        result = convert(profile, tuned(plan, profile) if tune else plan)
        if result.int8_change is None or (result.int8_change.loss or 0) <= allowed:
            return result
        errors = [choice.costs.int8_error or 0 for choice in plan.int8_choices]
        max_error = nextafter(median_high(errors), -1)  # the worse half stays float32


def _broken_by_packing(sign: str) -> ValueError:
    return ValueError(
        "the model does not work once its weights are packed, as happens if forward reaches them "
        "through parameters(); read them as layer.weight instead, which keeps that layer dense. "
        + sign
    )
