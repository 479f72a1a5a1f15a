"""Putting chosen masks on a model, and taking them off again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from paddle import nn

from .. import _paddle
from .._utils.interrupts import uninterrupted
from ..masks import Binding, Enrolment, Pool, courses_of, hooks
from ..masks.update import Choice
from ..optimizer import mask_master_weights
from .plan import Plan
from .weights import Weight, forget_reasons, places_in, weights_in

Model = TypeVar("Model", bound=nn.Layer)


def put_masks_on(
    plan: Plan, choices: dict[Weight, Choice], enrolments: Mapping[Weight, Enrolment] | None = None
) -> None:
    """Carry out a plan. This cannot be undone, so call it `uninterrupted`. It empties `choices`.

    A weight that has no place in `enrolments` leaves any schedule that it was in.
    """
    tensors = [weight.tensor for weight in choices]
    _paddle.forget_traces(tensors)
    bind(plan, choices, enrolments or {})
    mask_master_weights(tensors)


def bind(plan: Plan, choices: dict[Weight, Choice], enrolments: Mapping[Weight, Enrolment]) -> None:
    """The part of `put_masks_on` that looks at neither traced programs nor optimizers."""
    for pattern, weights in plan.groups:
        pool = Pool(pattern) if pattern.ranks_jointly else None
        for weight in weights:
            choice = choices.pop(weight)
            binding = weight.binding or Binding(weight.tensor, choice)
            binding.enrol(enrolments.get(weight))
            binding.apply(choice, pool)
            for use in weight.uses:
                hooks.attach(use.place.layer, use.attribute, binding)
    for weight, reason in plan.dense.items():
        weight.remember_reason(reason)


def finalize(model: Model) -> Model:
    """Make the zeros part of ordinary weights: remove the masks and hooks, in place.

    The Parameter objects stay the same, and the state dict gets the dense model's keys. Nothing
    protects the zeros afterwards, so finalize when training is over. Twice is harmless.

    Args:
        model: A model, or a part of one.

    Returns:
        `model`.

    Raises:
        TypeError: If `model` is not a layer.
    """
    places = places_in(model)
    masked = [weight for weight in weights_in(places) if weight.binding]
    warn_if_short(masked)
    with uninterrupted():
        take_masks_off(masked)
        for place in places:
            forget_reasons(place.layer)
    return model


def warn_if_short(weights: list[Weight]) -> None:
    """Warn of each schedule that has not yet brought these weights to their target."""
    for course in courses_of(weight.binding for weight in weights):
        course.warn_if_short()


def take_masks_off(weights: list[Weight]) -> None:
    """Unmask some weights and leave their layers' other masks. Call it `uninterrupted`."""
    if not weights:
        return
    _paddle.forget_traces(weight.tensor for weight in weights)
    for weight in weights:
        binding = weight.binding
        assert binding is not None
        for layer in {use.place.layer for use in weight.uses}:
            others = {name: b for name, b in hooks.bindings_of(layer).items() if b is not binding}
            hooks.detach(layer)
            for name, other in others.items():
                hooks.attach(layer, name, other)
        # A layer outside the model may share the weight, and keeps it masked.
        if not binding.holders:
            binding.release()
