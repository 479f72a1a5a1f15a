"""Applying computed masks to a model, and removing them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeVar

from paddle import nn

from .. import _paddle
from .._utils.interrupts import uninterrupted
from .._utils.warnings import warn
from ..masks import Binding, GlobalGroup, ScheduleEntry, hooks, loading, schedules_of
from ..masks.update import MaskUpdate
from ..optimizer.updates import copy_to_master_weights, mask_master_weights
from .plan import Plan
from .weights import Weight, forget_reasons, list_layers, list_weights

Model = TypeVar("Model", bound=nn.Layer)


def apply_masks(
    plan: Plan,
    updates: dict[Weight, MaskUpdate],
    schedule_entries: Mapping[Weight, ScheduleEntry[Binding]] | None = None,
) -> None:
    """Apply the masks in `updates` to the model, and update traced programs and master weights.

    This cannot be undone, so call it inside `uninterrupted()`. It empties `updates`. A weight that
    is not in `schedule_entries` leaves any schedule that it was in.
    """
    tensors = [weight.tensor for weight in updates]
    forget_traces(updates)
    attach_masks(plan, updates, schedule_entries or {})
    mask_master_weights(tensors)


def forget_traces(weights: Collection[Weight]) -> None:
    """Drop the cached `to_static` programs that use these weights, or warn that this failed."""
    uses = (use for weight in weights for use in weight.uses)
    layers = {named.layer for use in uses for named in use.owner.ancestry()}
    try:
        _paddle.forget_traces([weight.tensor for weight in weights], layers)
    except ImportError as error:
        warn(f"{error}. Until then, call to_static only after the masks are in place")


def attach_masks(
    plan: Plan,
    updates: dict[Weight, MaskUpdate],
    schedule_entries: Mapping[Weight, ScheduleEntry[Binding]],
) -> None:
    """Prune each planned weight, attach its mask to its layers, and record why others are dense.

    This empties `updates`. Unlike `apply_masks`, it leaves traced programs and optimizers alone.
    """
    for pattern, weights in plan.groups:
        group = GlobalGroup[Binding](pattern) if pattern.ranks_jointly else None
        for weight in weights:
            update = updates.pop(weight)
            binding = weight.binding or Binding(weight.tensor, update)
            binding.join_schedule(schedule_entries.get(weight))
            binding.apply(update, group)
            for use in weight.uses:
                hooks.attach(use.owner.layer, use.attribute, binding)
    for weight, reason in plan.dense.items():
        weight.remember_reason(reason)


def finalize(model: Model) -> Model:
    """Make the zeros part of ordinary weights: remove the masks and hooks, in place.

    The Parameter objects stay the same, and the state dict gets the dense model's keys. Nothing
    protects the zeros afterwards, so finalize when training is over. A second call has no effect.

    Args:
        model: A model, or a part of one.

    Returns:
        `model`.

    Raises:
        TypeError: If `model` is not a layer.
        ValueError: If a schedule has not reached its target. The model is then unchanged.
    """
    named_layers = list_layers(model)
    masked = [weight for weight in list_weights(named_layers) if weight.binding]
    check_before_shipping(masked)
    was_written = any(weight.binding and weight.binding.was_written for weight in masked)
    with uninterrupted():
        remove_masks(masked)
        copy_to_master_weights(model.parameters() if was_written else [])
        for named in named_layers:
            forget_reasons(named.layer)
    return model


def check_before_shipping(weights: list[Weight]) -> None:
    """Raise ValueError if these weights would lose their masks before they reach their target."""
    for runner in schedules_of(weight.binding for weight in weights):
        if message := runner.why_short_of_target():
            raise ValueError(message)
    warn_before_saving(weights)


def warn_before_saving(weights: list[Weight]) -> None:
    """Warn if these weights are about to be saved short of their target, or with lost writes."""
    for binding in filter(None, (weight.binding for weight in weights)):
        binding.warn_if_stale_average()
        binding.warn_if_written_behind_mask()
    for runner in schedules_of(weight.binding for weight in weights):
        runner.warn_if_unfinished()


def remove_masks(weights: list[Weight]) -> None:
    """Remove the masks of `weights`, keeping their zeros and their layers' other masks.

    Call this inside `uninterrupted()`.
    """
    if not weights:
        return
    forget_traces(weights)
    for weight in weights:
        binding = weight.binding
        assert binding is not None
        for layer in {use.owner.layer for use in weight.uses}:
            others = {name: b for name, b in hooks.bindings_of(layer).items() if b is not binding}
            hooks.detach(layer)
            for name, other in others.items():
                hooks.attach(layer, name, other)
        # A layer outside the model may share the weight, and keeps it masked.
        if not binding.holders:
            loading.uninstall(binding)
            binding.release()
