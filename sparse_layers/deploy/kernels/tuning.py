"""Tuning a plan for the whole model, by timing its exports in Paddle's predictor.

A layer's own time misleads: between a dense convolution and a kernel, oneDNN converts the layout.
"""

from __future__ import annotations

from paddle import nn

from ... import _paddle
from ..._utils import files
from ..._utils.copying import deep_copy
from ...reporting import Acceleration, report
from .. import serving
from .plan import MIN_SPEEDUP, Choice, KernelPlan
from .profile import Profile

_MIN_WORK = 20_000_000  # multiply-adds; a smaller model's time is mostly the predictor's overhead


def tuned(plan: KernelPlan, profile: Profile) -> KernelPlan:
    """Return the variant of a plan that makes the fastest program, with how to serve it.

    If the model cannot be saved and served, the choices stay as they are, and the plan says why.
    """
    if plan.is_dense or (report(profile.model, profile.example).multiply_adds or 0) < _MIN_WORK:
        return plan
    slower = "the whole model is faster without sparse kernels"
    dense = KernelPlan([c if c.packed is None else c.left_dense(slower) for c in plan.choices])
    plans = [dense, plan]
    all_convolutions = list(map(_with_convolution_on_kernel, plan.choices))
    if any(new is not old for new, old in zip(all_convolutions, plan.choices)):
        plans.append(KernelPlan(all_convolutions))
    with files.scratch_folder() as folder:
        exports = serving.Exports(folder, profile.example)
        for each in plans:
            each.apply(trial := _paddle.untraced_copy(profile.model, deep_copy))
            exports.add(trial)
        if not (times := exports.times()):
            return KernelPlan(plan.choices, Acceleration(serving=exports.failure))
    best = [min(by_setting.values()) for by_setting in times]
    index = min(range(1, len(plans)), key=best.__getitem__)
    # An int8 plan stays: int8 was asked for, and it also makes the files small.
    if not plan.int8_choices and best[0] * MIN_SPEEDUP < best[index]:
        index = 0
    return KernelPlan(plans[index].choices, exports.advice(times[index], best[0]))


def _with_convolution_on_kernel(choice: Choice) -> Choice:
    """Put a convolution that stays dense on its kernel; return any other choice as it is."""
    costs = choice.costs
    if choice.packed is not None or costs.obstacle or not isinstance(costs.layer, nn.Conv2D):
        return choice
    return choice.on_kernel(costs.in_float32, "float32", "chosen for the whole model's speed")
