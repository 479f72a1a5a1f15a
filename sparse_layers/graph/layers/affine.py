"""Recognising operators that compute `scale * x + shift` with constants."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from ..._paddle.operators import Operator, Value
from ..._utils.arrays import Array
from ..._utils.tensors import FLOAT_DTYPES, to_array
from .. import meanings
from ..meanings import Family, operand
from .constants import Constant, Role

ARITHMETIC = ("add", "subtract", "multiply", "divide")


class Affine(NamedTuple):
    """`scale * x + shift` in float64, where each is one number or one for each channel.

    Attributes:
        axis: The axis of the channels, counted from the end; None if both are single numbers.
        role: The highest role of the constants.
    """

    x: Value
    scale: Array
    shift: Array
    axis: int | None = None
    role: Role = Role.BUFFER

    @property
    def is_identity(self) -> bool:
        return self.axis is None and self.scale.item() == 1 and self.shift.item() == 0

    def then(self, after: Affine) -> Affine:
        """Return this step followed by `after`."""
        scale, shift = after.scale * self.scale, after.scale * self.shift + after.shift
        return Affine(self.x, scale, shift, self.axis or after.axis, max(self.role, after.role))


def affine_of(op: Operator, constants: Mapping[Hashable, Constant]) -> Affine | None:
    """Return what an operator computes, if that is an affine step with finite constants."""
    if len(op.outputs) != 1 or not meanings.is_known(op):
        return None
    found = None
    if meanings.family_of(op) is Family.COPY and "x" in op.inputs:
        found = by_numbers(operand(op, "x"), 1, 0)
    elif meanings.is_inference_dropout(op):
        found = _dropout(op)
    elif numbers := meanings.scale_and_shift(op):
        found = by_numbers(operand(op, "x"), *numbers)
    elif op.kind in ARITHMETIC:
        found = _arithmetic(op, constants)
    elif meanings.is_frozen_norm(op):
        found = _batch_norm(op, constants)
    is_finite = found and np.isfinite(found.scale).all() and np.isfinite(found.shift).all()
    return found if is_finite else None


def by_numbers(x: Value, scale: float, shift: float) -> Affine:
    return Affine(x, np.array([scale], np.float64), np.array([shift], np.float64))


def _dropout(op: Operator) -> Affine | None:
    found = op.attributes
    if (rate := found.get("dropout_prob", found.get("p"))) is None:
        return None
    scale = 1 if found["mode"] == "upscale_in_train" else 1 - rate
    return by_numbers(operand(op, "x"), scale, 0)


def _arithmetic(op: Operator, constants: Mapping[Hashable, Constant]) -> Affine | None:
    x, other = operand(op, "x"), operand(op, "y")
    if is_swapped := x.key in constants:
        x, other = other, x
    constant = constants.get(other.key)
    if constant is None or x.key in constants or constant.value.dtype not in FLOAT_DTYPES:
        return None
    shape = _aligned(tuple(constant.value.shape), x, op.attributes.get("axis", -1))
    axes = [axis - len(shape) for axis, size in enumerate(shape) if size != 1]
    if len(shape) > len(x.shape) or len(axes) > 1 or (axes and x.shape[axes[0]] != prod(shape)):
        return None
    values, one, zero = _numbers(constant), np.ones(1), np.zeros(1)
    if op.kind == "divide":
        if is_swapped or not values.all():
            return None
        scale, shift = 1 / values, zero
    elif op.kind == "subtract":
        scale, shift = (-one, values) if is_swapped else (one, -values)
    else:
        scale, shift = (one, values) if op.kind == "add" else (values, zero)
    return Affine(x, scale, shift, axes[0] if axes else None, constant.role)


def _aligned(shape: tuple[int, ...], x: Value, axis: int) -> tuple[int, ...]:
    """Return a shape that broadcasts from the end, for one that the old IR starts at `axis`."""
    return shape if axis == -1 else shape + (1,) * (len(x.shape) - axis - len(shape))


def _batch_norm(op: Operator, constants: Mapping[Hashable, Constant]) -> Affine | None:
    x = operand(op, "x")
    slots = [slot for slot in ("mean", "variance", "scale", "bias") if slot in op.inputs]
    if any(operand(op, slot).key not in constants for slot in slots):
        return None
    parts = {slot: constants[operand(op, slot).key] for slot in slots}
    numbers = {"scale": np.ones(1), "bias": np.zeros(1)}
    numbers |= {slot: _numbers(part) for slot, part in parts.items()}
    with np.errstate(all="ignore"):
        scale = numbers["scale"] / np.sqrt(numbers["variance"] + op.attributes["epsilon"])
    is_last = meanings.channel_axis(op) == -1
    role = parts["bias"].role if "bias" in parts else Role.BUFFER
    shift = numbers["bias"] - scale * numbers["mean"]
    return Affine(x, scale, shift, -1 if is_last else 1 - len(x.shape), role)


def _numbers(constant: Constant) -> Array:
    return to_array(constant.value).astype(np.float64).ravel()
