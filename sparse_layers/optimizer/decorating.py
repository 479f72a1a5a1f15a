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

_MARK = "_sparse_layers_updates"


def decorate(optimizer: Optimizer) -> Optimizer:
    """Make `optimizer` zero the pruned weights, and their master copies, after each update.

    Its updates also drive any schedule, whose position its state dict then holds.

    Call it before or after `sparsify`; twice is harmless. If one optimizer wraps another, as
    `LookAhead` does, decorate the outer one. With `fleet.distributed_optimizer`, either will do.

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
        positions.warn_if_lost(optimizer)
        decorated = own[_MARK] = DecoratedOptimizer(optimizer)
        for name in _paddle.UPDATE_METHODS:
            wrap_method(optimizer, name, _update, decorated, name)
        wrap_method(optimizer, "state_dict", positions.state_dict, decorated)
        for name in ("set_state_dict", "load_state_dict"):
            wrap_method(optimizer, name, positions.set_state_dict, decorated)
    own[_MARK].mask_master_weights()
    return optimizer


def wrap_method(optimizer: Any, name: str, wrapper: Callable[..., Any], *state: Any) -> None:
    """On this object alone, route a method, if it has it, to `wrapper(*state, method, ...)`."""
    if (method := getattr(optimizer, name, None)) is not None:
        # A partial, unlike a closure, follows the optimizer into a deep copy.
        bound = functools.partial(wrapper, *state, method)
        vars(optimizer)[name] = functools.update_wrapper(bound, method, updated=())


def parameters_of(optimizer: Any) -> list[Tensor]:
    """The Parameters that a decorated optimizer updates, on this rank or another."""
    return vars(optimizer)[_MARK].sharding.parameters()


def check_optimizer(optimizer: object) -> None:
    if not _paddle.is_optimizer(optimizer):
        got = "a class" if isinstance(optimizer, type) else type(optimizer).__name__
        raise TypeError(f"optimizer must be a Paddle optimizer, got {got}")


@_paddle.hidden_from_sot
def _update(
    decorated: DecoratedOptimizer, name: str, method: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not paddle.in_dynamic_mode():
        return method(*args, **kwargs)
    named = _paddle.named_for_update(name, args, kwargs)
    if decorated.running is not None:
        # `step` and `minimize` call `_apply_optimize`; the outermost call masks, once.
        decorated.running.update((id(weight), weight) for weight in named)
        return method(*args, **kwargs)
    decorated.check_mode()
    weights = decorated.weights(named)
    due = [
        runner for runner in schedules_of(map(binding_of, weights.values())) if runner.is_running
    ]
    if due and decorated.sharding.is_active():
        raise RuntimeError(
            "a schedule cannot run under sharding, where a rank updates only some weights; "
            "use DataParallel until it has ended"
        )
    decorated.running = weights
    try:
        with claiming(due) as runners:
            for runner in runners:
                runner.before_update(decorated.optimizer)
            result = method(*args, **kwargs)
            for runner in runners:
                runner.after_update(weights, _paddle.was_skipped(decorated.optimizer))
            return result
    finally:
        decorated.running = None
        # Also after an update that GradScaler skipped, which is cheaper than asking.
        decorated.mask(weights)
