"""Overrides of `set_value` for a masked weight and its mask. `set_state_dict` loads through it."""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import _paddle
from .._utils.arrays import support_of
from .._utils.tensors import exceeds, magnitude, nonzero, widened
from .._utils.warnings import warn
from . import averaging, pruned_values
from .binding import LOST_WRITE, Binding
from .global_group import GlobalGroup
from .pending_load import PendingLoad
from .straight_through import calling_layer
from .update import Candidate, MaskUpdate, compute_masks


class _Override:
    """Base class of the overrides of a tensor's methods. Copying an override gives None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _SetWeight(_Override):
    """A masked weight's `set_value`, which loads new values and keeps the weight pruned.

    The mask is kept if the new values fit it. Otherwise a new mask is computed by magnitude.
    """

    def __init__(self, binding: Binding) -> None:
        self.binding = binding

    @_paddle.hidden_from_sot
    def __call__(self, value: Any) -> None:
        binding, weight = self.binding, self.binding.weight
        loading = _paddle.tensors_being_loaded()
        is_deliberate = binding.is_in_use or (loading is None and _is_small_change(binding, value))
        if binding.keeps_pruned_values and loading is not None and binding.values_aside is None:
            # They are the optimizer's state, and outlast a swap of weights, as for an EMA.
            pruned_values.set_aside(binding)
        elif binding.keeps_pruned_values and loading is None and calling_layer() is not None:
            binding.values_aside, binding.is_constrained = None, True  # they missed this write
        type(weight).set_value(weight, value)
        binding.was_written = True
        load = binding.pending_load = PendingLoad()
        with _paddle.computing_on(weight):
            if exceeds(nonzero(weight), nonzero(binding.mask)):
                pattern = binding.current_pattern() or binding.pattern
                (update,) = compute_masks(pattern, [_magnitude_candidate(binding)])
                unpruned = _paddle.alias(weight).clone().cpu()
                _adopt_provisionally(binding, update)
                load.values = unpruned
        if binding.group is not None:
            _rerank_if_all_loaded(binding.group)
        mask_follows = any(tensor is binding.mask for tensor in loading or ())
        if is_deliberate and not mask_follows and _has_lost_values(binding):
            warn(LOST_WRITE)


class _CopyToWeight(_Override):
    """A masked weight's `copy_`, which unlike other in-place operators does not count its write."""

    def __init__(self, binding: Binding) -> None:
        self.binding = binding

    @_paddle.hidden_from_sot
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.binding.note_write()
        return Tensor.copy_(self.binding.weight, *args, **kwargs)


class _SetMask(_Override):
    """A mask's `set_value`, which installs an external mask of any dtype and pattern."""

    def __init__(self, binding: Binding) -> None:
        self._binding = weakref.ref(binding)
        self._mask = weakref.ref(binding.mask)

    @_paddle.hidden_from_sot
    def __call__(self, value: Any) -> None:
        binding = self._binding()
        if binding is None:
            Tensor.set_value(self._mask(), value)
            return
        mask, load = _checked_mask(value, binding), binding.pending_load
        if isinstance(value, Tensor) and value.data_ptr() == binding.mask.data_ptr():
            # The state dict holds the live mask, which loading the weight may have overwritten.
            if load and load.replaced:
                binding.apply(load.replaced, binding.group)
            binding.pending_load = None
            return
        binding.note_loaded_mask()
        looks_averaged = _looks_averaged(value, mask, binding)
        update = MaskUpdate(binding.layout, binding.pattern, mask, None, is_external=True)
        binding.apply(update, binding.group)
        if looks_averaged:
            warn(
                "the loaded masks make the model denser. They are from an earlier stage of "
                f"pruning, or an EMA has averaged them along with the weights. {averaging.REMEDY}"
            )


def install(binding: Binding) -> None:
    """Override the methods that write to the weight and the mask.

    The weight then owns the binding.
    """
    if binding_of(binding.weight) is not binding:
        binding.weight.set_value = _SetWeight(binding)
        binding.weight.copy_ = _CopyToWeight(binding)
        binding.mask.set_value = _SetMask(binding)


def uninstall(binding: Binding) -> None:
    """Remove the overrides from the weight and the mask."""
    del binding.weight.set_value, binding.weight.copy_, binding.mask.set_value


def binding_of(weight: object) -> Binding | None:
    """Return the binding of `weight`, or None if `weight` is not masked."""
    override = getattr(weight, "set_value", None)
    return override.binding if isinstance(override, _SetWeight) else None


def _checked_mask(values: Any, binding: Binding) -> Tensor:
    """Check the type and shape of a given mask, and return it as bools on the weight's device."""
    if not isinstance(values, (Tensor, np.ndarray)):
        raise TypeError(f"a mask must be a tensor or an array, got {type(values).__name__}")
    if tuple(values.shape) != binding.layout.shape:
        raise ValueError(
            f"a mask of shape {list(values.shape)} does not fit a weight of shape "
            f"{list(binding.layout.shape)}"
        )
    flags = nonzero(values) if isinstance(values, Tensor) else support_of(values)
    return _paddle.copy_beside(flags, binding.weight)


def _adopt_provisionally(binding: Binding, update: MaskUpdate) -> None:
    """Give a freshly loaded weight a new mask, and keep the old one in its pending load."""
    load = binding.pending_load
    assert load is not None
    if load.replaced is None:
        with _paddle.computing_on(binding.mask):
            mask = nonzero(binding.mask).clone()
        load.replaced = MaskUpdate(binding.layout, binding.pattern, mask, **vars(binding.origin))
    binding.adopt(update)


def _is_small_change(binding: Binding, value: Any) -> bool:
    """Whether `value` is the weight plus a smaller term, as in a merge, and not new values."""
    if not isinstance(value, (Tensor, np.ndarray)) or tuple(value.shape) != binding.layout.shape:
        return False
    with _paddle.computing_on(binding.mask):
        old = widened(binding.weight)
        new = widened(_paddle.copy_beside(value, binding.mask)).astype(old.dtype)
        change = ((new - old) * nonzero(binding.mask).astype(old.dtype)).abs().sum()
        return 0 < float(change) < 0.5 * float(old.abs().sum())


def _has_lost_values(binding: Binding) -> bool:
    """Whether the provisional mask of a pending load has pruned any non-zero that was loaded."""
    with _paddle.computing_on(binding.mask):
        return exceeds(nonzero(binding.unpruned_values()), nonzero(binding.weight))


def _looks_averaged(value: Any, mask: Tensor, binding: Binding) -> bool:
    """Whether a loaded mask looks like an average of the masks that a weight has had.

    Such an average holds fractions or, once cast to bool, is the union of those masks.
    """
    load = binding.pending_load
    with _paddle.computing_on(mask):
        is_float = isinstance(value, Tensor) or value.dtype.kind == "f"
        if is_float and averaging.has_fractions(_paddle.copy_beside(value, mask)):
            return True
        old = load.replaced.mask if load and load.replaced else nonzero(binding.mask)
        return binding.is_in_use and exceeds(mask, old) and not exceeds(old, mask)


def _rerank_if_all_loaded(group: GlobalGroup[Binding]) -> None:
    """Recompute a global group's masks, once a checkpoint without masks has loaded all members.

    The masks stay as they are if all the loaded weights fit them.
    """
    members = list(group.members.values())
    loads = [m.pending_load for m in members if m.pending_load and m.pending_load.awaits_group]
    if len(loads) < len(members):
        return
    if any(load.values is not None for load in loads):
        updates = compute_masks(group.pattern, list(map(_magnitude_candidate, members)))
        for member, update in zip(members, updates):
            _adopt_provisionally(member, update)
    for load in loads:
        load.awaits_group = False


def _magnitude_candidate(binding: Binding) -> Candidate:
    """Return the binding's weight as a `Candidate` that is scored by magnitude."""

    def scores() -> Tensor:
        # Raising would leave a checkpoint half loaded. NaN is kept, for the report to find.
        magnitudes = magnitude(binding.unpruned_values())
        return paddle.where(magnitudes < math.inf, magnitudes, paddle.full_like(magnitudes, 1e30))

    return Candidate(binding.layout, binding.unpruned_values, scores)
