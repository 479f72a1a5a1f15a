"""`decorate`: masking after each optimizer update."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import paddle
from paddle import Tensor

from . import _paddle
from .binding import binding_of

Optimizer = TypeVar("Optimizer")

_MARK = "_sparse_layers_updates"


def decorate(optimizer: Optimizer) -> Optimizer:
    """Make `optimizer` zero the pruned weights, and their master copies, after each update.

    Call it before or after `sparsify`; twice is harmless. If one optimizer wraps another, as
    `LookAhead` does, decorate the outer one.

    Args:
        optimizer: A Paddle optimizer.

    Returns:
        The same object.

    Raises:
        TypeError: If `optimizer` is not one.

    Example:
        >>> optimizer = decorate(paddle.optimizer.AdamW(parameters=model.parameters()))
    """
    check_optimizer(optimizer)
    # Wrappers forward attributes to the optimizer inside, so only `vars` speaks for this one.
    own = vars(optimizer)
    if _MARK not in own:
        updates = own[_MARK] = _Updates(optimizer)
        for name in _paddle.UPDATE_METHODS:
            if (method := getattr(optimizer, name, None)) is not None:
                wrapper = functools.partial(_update, updates, name, method)
                own[name] = functools.update_wrapper(wrapper, method, updated=())
    own[_MARK].mask_master_weights()
    return optimizer


def mask_master_weights(weights: Iterable[Tensor]) -> None:
    """Bring the decorated optimizers that update any of `weights` in line with new masks."""
    ids = {id(weight) for weight in weights}
    for updates in _paddle.live_instances(_Updates):
        if any(id(p) in ids for p in _paddle.optimizer_parameters(updates.optimizer)):
            updates.mask_master_weights()


def check_optimizer(optimizer: object) -> None:
    if not _paddle.is_optimizer(optimizer):
        got = "a class" if isinstance(optimizer, type) else type(optimizer).__name__
        raise TypeError(f"optimizer must be a Paddle optimizer, got {got}")


class _Updates:
    """The state that an optimizer's wrapped methods share."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        # The parameters that the running update has named; None between updates.
        self.named: list[Tensor] | None = None

    def mask(self, named: Iterable[Tensor]) -> None:
        tables = _paddle.master_weights(self.optimizer)
        weights = {id(w): w for w in (*_paddle.optimizer_parameters(self.optimizer), *named)}
        # Backwards, since the last weights to be updated are the likeliest to be in the cache.
        for weight in reversed(weights.values()):
            if binding := binding_of(weight):
                binding.after_update(table[weight.name] for table in tables if weight.name in table)

    def mask_master_weights(self) -> None:
        if paddle.in_dynamic_mode() and _paddle.master_weights(self.optimizer):
            self.mask(())


@_paddle.hidden_from_sot
def _update(updates: _Updates, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not paddle.in_dynamic_mode():
        return method(*args, **kwargs)
    named = _paddle.named_for_update(name, args, kwargs)
    if updates.named is not None:
        # `step` and `minimize` call `_apply_optimize`; the outermost call masks, once.
        updates.named += named
        return method(*args, **kwargs)
    updates.named = named
    try:
        return method(*args, **kwargs)
    finally:
        updates.named = None
        # Also after an update that GradScaler skipped: asking whether it did would sync the device.
        updates.mask(named)
