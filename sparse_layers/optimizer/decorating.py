"""`decorate`: masking after each optimizer update."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from paddle import Tensor

from .. import _paddle
from ..masks import binding_of, schedules_of
from . import positions
from .updates import DecoratedOptimizer, claiming

Optimizer = TypeVar("Optimizer")

_DECORATED_ATTRIBUTE = "_sparse_layers_updates"


def decorate(optimizer: Optimizer) -> Optimizer:
    """Make `optimizer` zero the pruned weights, and their master copies, after each update.

    The optimizer's updates also drive any schedule, and its state dict holds the schedule's step.

    Call it before or after `sparsify`. Calling it again is safe. If one optimizer wraps another,
    as `LookAhead` does, decorate the outer one. With `fleet.distributed_optimizer`, decorate
    either the inner or the outer one.

    Args:
        optimizer: A Paddle optimizer.

    Returns:
        The same object.

    Raises:
        TypeError: If `optimizer` is not a Paddle optimizer.

    Example:
        >>> optimizer = decorate(paddle.optimizer.AdamW(parameters=model.parameters()))
    """
    decorated = decorate_updates(optimizer)
    if not decorated.saves_positions:
        decorated.saves_positions = True
        positions.take_loaded(decorated)
        wrap_method(optimizer, "state_dict", positions.state_dict, decorated)
        for name in ("set_state_dict", "load_state_dict"):
            wrap_method(optimizer, name, positions.set_state_dict, decorated)
    return optimizer


def decorate_updates(optimizer: Any) -> DecoratedOptimizer:
    """Do what `decorate` does, but leave the optimizer's state dict as it is."""
    check_optimizer(optimizer)
    # Wrappers forward attributes to the optimizer inside, so check this object's own `vars`.
    attributes = vars(optimizer)
    if _DECORATED_ATTRIBUTE not in attributes:
        decorated = attributes[_DECORATED_ATTRIBUTE] = DecoratedOptimizer(optimizer)
        for name in _paddle.UPDATE_METHODS:
            wrap_method(optimizer, name, _masked_update, decorated, name)
    attributes[_DECORATED_ATTRIBUTE].mask_master_weights()
    return attributes[_DECORATED_ATTRIBUTE]


def wrap_method(optimizer: Any, name: str, wrapper: Callable[..., Any], *state: Any) -> None:
    """Replace the optimizer's method `name` with `wrapper(*state, method, ...)`.

    Only this instance changes. If the optimizer has no such method, nothing happens.
    """
    if (method := getattr(optimizer, name, None)) is not None:
        # A partial, unlike a closure, follows the optimizer into a deep copy.
        bound = functools.partial(wrapper, *state, method)
        vars(optimizer)[name] = functools.update_wrapper(bound, method, updated=())


def parameters_of(optimizer: Any, in_step: bool = False) -> list[Tensor]:
    """Return the Parameters that a decorated optimizer updates, on this rank or another."""
    sharding = vars(optimizer)[_DECORATED_ATTRIBUTE].sharding
    if in_step:
        sharding.note_step()
    return sharding.parameters()


def check_optimizer(optimizer: object) -> None:
    """Raise TypeError unless `optimizer` is a Paddle optimizer instance."""
    if not _paddle.is_optimizer(optimizer):
        got = "a class" if isinstance(optimizer, type) else type(optimizer).__name__
        raise TypeError(f"optimizer must be a Paddle optimizer, got {got}")


@_paddle.hidden_from_sot
def _masked_update(
    decorated: DecoratedOptimizer, name: str, method: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run the optimizer's update method `name`, advance the schedules, and mask the weights."""
    if not paddle.in_dynamic_mode():
        return method(*args, **kwargs)
    named = _paddle.named_for_update(name, args, kwargs)
    if decorated.running is not None:
        # `step` and `minimize` call `_apply_optimize`; the outermost call masks, once.
        decorated.running.update((id(weight), weight) for weight in named)
        return method(*args, **kwargs)
    decorated.sharding.note_step()
    decorated.check_mode()
    positions.catch_up(decorated)
    decorated.waiting = []  # a schedule that begins after this update is a new one
    weights = decorated.weights(named)
    active_runners = [
        runner for runner in schedules_of(map(binding_of, weights.values())) if runner.is_running
    ]
    if active_runners and decorated.sharding.is_active():
        raise RuntimeError(
            "a schedule cannot run under sharding, where a rank updates only some weights; "
            "use DataParallel until it has ended"
        )
    decorated.running = weights
    try:
        with claiming(active_runners) as runners:
            for runner in runners:
                runner.before_update(decorated.optimizer)
            decorated.follow_writes(weights)
            result = method(*args, **kwargs)
            for runner in runners:
                runner.after_update(weights, _paddle.was_skipped(decorated.optimizer))
            return result
    finally:
        decorated.running = None
        # Mask even if GradScaler skipped the update: that is cheaper than checking for a skip.
        decorated.mask(weights)
